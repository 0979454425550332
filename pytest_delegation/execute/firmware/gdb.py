"""Control an Arm CPU in QEMU through GDB's remote protocol, over pipes."""

import os
import re
import selectors
import time
from typing import IO

SP, LR, PC = 13, 14, 15
_PACKET = re.compile(rb"\$([^#]*)#..", re.DOTALL)


class Debugger:
    """Raises `EOFError` once QEMU has ended, and `TimeoutError` after `deadline`."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes], deadline: float) -> None:
        self.deadline = deadline
        self._requests, self._replies, self._unread = requests, replies, b""
        self._breakpoints: set[int] = set()
        # QEMU gives no access to single registers until the client has asked what they are.
        self._ask("qXfer:features:read:target.xml:0,ffb")

    def register(self, number: int) -> int:
        return int.from_bytes(bytes.fromhex(self._ask(f"p{number:x}")), "little")

    def set_register(self, number: int, value: int) -> None:
        self._ask(f"P{number:x}={value.to_bytes(4, 'little').hex()}")

    def words(self, address: int, count: int) -> list[int]:
        data = bytes.fromhex(self._ask(f"m{address:x},{4 * count:x}"))
        return [int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4)]

    def return_address(self) -> int:
        """Valid at a function's first instruction. The lowest bit only marks Thumb code."""
        return self.register(LR) & ~1

    def return_with(self, value: int) -> None:
        """Skip the function at whose first instruction the CPU stands."""
        self.set_register(0, value)
        self.set_register(PC, self.return_address())

    def stop_at(self, *addresses: int) -> None:
        for address in set(addresses) - self._breakpoints:
            self._ask(f"Z0,{address:x},2")
            self._breakpoints.add(address)

    def step(self) -> None:
        """Run one instruction, even if it has a breakpoint."""
        address = self.register(PC)
        self._ask(f"z0,{address:x},2")
        self._ask("s")
        self._ask(f"Z0,{address:x},2")

    def resume(self) -> int:
        """Run to the next breakpoint, and give its address."""
        if not self._ask("c").startswith("T"):
            raise EOFError
        return self.register(PC)

    def monitor(self, command: str) -> str:
        """What a command of QEMU's monitor prints."""
        text, reply = b"", self._ask(f"qRcmd,{command.encode().hex()}")
        while reply != "OK":
            text, reply = text + bytes.fromhex(reply[1:]), self._reply()
        return text.decode()

    def _ask(self, request: str) -> str:
        self._send(f"${request}#{sum(request.encode()) % 256:02x}")
        return self._reply()

    def _send(self, text: str) -> None:
        try:
            os.write(self._requests.fileno(), text.encode())
        except BrokenPipeError:
            raise EOFError from None

    def _reply(self) -> str:
        while not (packet := _PACKET.search(self._unread)):
            with selectors.DefaultSelector() as selector:
                selector.register(self._replies, selectors.EVENT_READ)
                left = self.deadline - time.monotonic()
                if left <= 0 or not selector.select(left):
                    raise TimeoutError
            if not (data := os.read(self._replies.fileno(), 2**16)):
                raise EOFError
            self._unread += data
        self._unread = self._unread[packet.end() :]
        self._send("+")
        return packet[1].decode()
