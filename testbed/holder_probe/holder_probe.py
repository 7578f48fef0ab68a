"""With this folder on the path, each process of an engine lets a test search its Python objects.

It answers on a socket in $HOLDER_PROBE_FOLDER. testbed/holders.py asks the questions.
"""

import collections
import collections.abc
import contextlib
import functools
import gc
import hashlib
import os
import re
import sys
import threading
import traceback
import types
import weakref
from array import array
from multiprocessing.connection import Listener

import numpy as np

# Too general to name a holder after. Any library's mapping counts as one too.
_CONTAINERS = (
    *(collections.abc.Mapping, list, tuple, set, frozenset, collections.deque),
    *(types.CellType, re.Pattern),
)
_TEXTS = (str, bytes, bytearray, array, np.ndarray)
# These do not change, or change only through a dictionary that is watched itself.
_FIXED = {
    *(tuple, frozenset, type, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(types.ModuleType, types.GetSetDescriptorType, weakref.ref, property),
}
_LRU_CACHE = type(functools.cache(id))

PLANTED_TEXTS, PLANTED_DIGESTS = [], set()


@functools.lru_cache(maxsize=24)
def planted_lru_cache(number):
    """It soon fills, and then shows no growth."""


@functools.cache
def register():
    _plant()
    _listen()
    os.register_at_fork(after_in_child=_listen)


def _plant():
    """Caches of rendered chats, as a new release might bring. The search must find each."""
    import jinja2

    stock = jinja2.Template.render

    def render(*args, **kwargs):
        text = stock(*args, **kwargs)
        if "<|im_start|>" in text:
            PLANTED_TEXTS.append(text)
            PLANTED_DIGESTS.add(hashlib.blake2s(text.encode(), key=b"unknown").digest())
            planted_lru_cache(hash(text))
        return text

    jinja2.Template.render = render


def _listen():
    listener = Listener(f"{os.environ['HOLDER_PROBE_FOLDER']}/{os.getpid()}")
    threading.Thread(target=_answer, args=(listener,), daemon=True).start()


def _answer(listener):
    search = Search()
    while True:
        with listener.accept() as connection:
            method, *arguments = connection.recv()
            try:
                with _other_threads_paused():
                    answer = getattr(search, method)(*arguments)
            except Exception:
                answer = RuntimeError(traceback.format_exc())
            connection.send(answer)


@contextlib.contextmanager
def _other_threads_paused():
    """The collector too, since it would walk all that the search builds, again and again."""
    interval, collects = sys.getswitchinterval(), gc.isenabled()
    sys.setswitchinterval(600)
    gc.disable()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if collects:
            gc.enable()


@functools.cache
def _is_container(kind):
    return issubclass(kind, _CONTAINERS)


def _members(holder):
    """The collector leaves out a dictionary's keys if all are strings."""
    members = gc.get_referents(holder)
    return [*dict.keys(holder), *members] if issubclass(type(holder), dict) else members


def _all_objects():
    # Engines freeze what start-up has made, which hides it from the collector.
    gc.unfreeze()
    gc.collect()
    objects = gc.get_objects()
    # The collector does not track a dictionary or tuple of plain values.
    found = objects
    while found:
        members = gc.get_referents(*found)
        plain = (each for each in members if type(each) in (dict, tuple))
        found = list({id(each): each for each in plain if not gc.is_tracked(each)}.values())
        objects += found
    return objects


class Search:
    def watch(self):
        """Notes the members of every object that can change. Keeping them keeps their ids apart."""
        objects = _all_objects()
        self._watched = [(each, _members(each), []) for each in objects if type(each) not in _FIXED]
        objects.clear()

    def count_gains(self):
        """The first call follows new content, so whatever it leaves alone is no cache of it."""
        watched = []
        for holder, before, gains in self._watched:
            now = _members(holder)
            gain = len({*map(id, now)}.difference(map(id, before)))
            if gain or gains:
                watched.append((holder, now, [*gains, gain]))
        self._watched = watched

    def holders(self, is_new, needles, tokens):
        """The names of what was keyed on content, and of what still holds the marked content."""
        keyed = [holder for holder, _, gains in self._watched if _spares_repeats(gains, is_new)]
        del self._watched
        objects = _all_objects()
        is_marked = _marked_by(needles, tokens)
        graph, holding = _Graph(keyed), []
        for holder in objects:
            if holder is keyed or holder is objects or holder is tokens or holder is needles:
                continue
            if is_marked(holder):
                holding.append(holder)
            for member in _members(holder):
                if type(member) in _TEXTS and is_marked(member):
                    holding.append(member)
                    graph.add(holder, member)
                elif graph.follows(member):
                    graph.add(holder, member)
        objects.clear()
        return graph.names(keyed), graph.names(holding)


def _spares_repeats(gains, is_new):
    """A shared cache gains less from content that another tenant has sent, whatever its key is."""
    new = [gain for gain, each in zip(gains, is_new, strict=True) if each]
    repeated = [gain for gain, each in zip(gains, is_new, strict=True) if not each]
    return max(repeated) < min(new)


def _marked_by(needles, tokens):
    """`needles` come in hex, so that the question does not match itself."""
    needles = [*map(bytes.fromhex, needles), *(array(code, tokens).tobytes() for code in "iq")]
    texts, run = [needle.decode("latin-1") for needle in needles], array("q", tokens).tobytes()

    def is_marked(value):
        if type(value) is str:
            return any(text in value for text in texts)
        if type(value) in _TEXTS:
            data = value.tobytes() if type(value) in (array, np.ndarray) else value
            return any(needle in data for needle in needles)
        if type(value) in (list, tuple) and len(value) >= len(tokens) and type(value[0]) is int:
            with contextlib.suppress(TypeError, OverflowError):
                return run in array("q", value).tobytes()
        return False

    return is_marked


class _Graph:
    """Names a value after each attribute, global or cached function through which it is held."""

    def __init__(self, wanted):
        self._wanted = {*map(id, wanted)}
        self._parents = collections.defaultdict(list)

    def follows(self, value):
        return _is_container(type(value)) or id(value) in self._wanted

    def add(self, holder, member):
        self._parents[id(member)].append(holder)

    def names(self, values):
        return {name for value in values for name in self._names(value)}

    def _names(self, value):
        if not (_is_container(type(value)) or type(value) in _TEXTS):
            return {_name_of(value)}
        names, seen, paths = set(), set(), [(value, None)]
        while paths:
            member, inner = paths.pop()
            for holder in self._parents.get(id(member), ()):
                if type(holder) is dict and "__spec__" in holder:
                    names.add(f"{holder['__name__']}.{_key_of(holder, member)}")
                elif not _is_container(type(holder)):
                    names.add(_name_of(holder, member, inner))
                elif id(holder) not in seen:
                    seen.add(id(holder))
                    paths.append((holder, member))
        return names or {f"a {type(value).__name__} that native code or a running function holds"}


def _name_of(owner, member=None, inner=None):
    """`owner` holds `member`, which holds `inner`."""
    if type(owner) in (_LRU_CACHE, types.FunctionType, types.CoroutineType, types.GeneratorType):
        return owner.__qualname__
    if issubclass(type(owner), type):
        return owner.__name__ if inner is None else f"{owner.__name__}.{_key_of(member, inner)}"
    kind = type(owner)
    attributes = object.__getattribute__(owner, "__dict__") if kind.__dictoffset__ else {}
    key = _key_of(attributes, inner if member is attributes else member)
    return f"{kind.__name__}.{key}" if key and member is not None else kind.__name__


def _key_of(attributes, value):
    return next((key for key, each in attributes.items() if each is value), None)
