"""A server, measured through its OpenAI-style routes. docs/endpoints.md gives the rules."""

from genbench.systems.endpoint.system import EndpointSystem

__all__ = ["EndpointSystem"]
