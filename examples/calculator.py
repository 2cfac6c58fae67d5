"""Plain functions, for the `tools` environment. Run as a program, it serves the same ones over MCP."""

import sys


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


def divide(a: float, b: float) -> float:
    """Divide a by b."""
    return a / b


if __name__ == "__main__":
    from mcp.server.fastmcp import FastMCP

    server = FastMCP("calculator", log_level="WARNING", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
    for function in (multiply, divide):
        server.tool()(function)
    server.run("streamable-http" if sys.argv[1:] else "stdio")
