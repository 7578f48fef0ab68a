apiVersion: v2
name: prefixwall
description: vLLM replicas that keep tenants' prompts apart, behind a gateway and a router.
type: application
version: 0.2.0
appVersion: 0.2.0
# The first release in which a preStop hook can sleep without a program in the image.
kubeVersion: ">=1.30.0-0"
