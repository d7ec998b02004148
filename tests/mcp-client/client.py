"""The official MCP client, worked through stdin and stdout by the tests in tests/it/mcp.

Usage: client.py MODE COMMAND...

It starts COMMAND as a server, and prints the server's tools. Each line of input is then a call,
{"name": ..., "arguments": ...}, whose result it prints. The SDK checks every result against the
tool's output schema.
"""

import asyncio
import json
import sys

from mcp import Client, StdioServerParameters
from pydantic import BaseModel


def show(message: BaseModel) -> None:
    print(message.model_dump_json(by_alias=True, exclude_none=True), flush=True)


async def main(mode: str, command: str, *args: str) -> None:
    server = StdioServerParameters(command=command, args=list(args))
    async with Client(server, mode=mode) as client:
        show(await client.list_tools())
        while line := await asyncio.to_thread(sys.stdin.readline):
            call = json.loads(line)
            show(await client.call_tool(call["name"], call["arguments"]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
