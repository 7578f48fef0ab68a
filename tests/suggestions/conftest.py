from tests.approvals.conftest import catalogue, new_replica, publish, replica

__all__ = ["catalogue", "new_replica", "publish", "replica"]
