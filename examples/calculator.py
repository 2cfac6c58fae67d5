"""Plain functions, for the `tools` environment. Run as a program, it serves the same ones over MCP."""

import sys


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


def divide(a: float, b: float) -> float:
    """Divide a by b."""
    return a / b


if __name__ == "__main__":  # over stdio; or over HTTP, if given a port
    port = {"port": int(sys.argv[1])} if sys.argv[1:] else {}
    try:
        from mcp.server.mcpserver import MCPServer

        server, options = MCPServer("calculator", log_level="WARNING"), port
    except ImportError:  # version 1 of the SDK
        from mcp.server.fastmcp import FastMCP

        server, options = FastMCP("calculator", log_level="WARNING", **port), {}
    for function in (multiply, divide):
        server.tool()(function)
    server.run("streamable-http" if port else "stdio", **options)
