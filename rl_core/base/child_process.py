"""End a child process when its parent does, however that ends."""

import os
import threading
from collections.abc import Callable


def exit_with_parent(first: Callable[[], object] = lambda: None, status: int = 1) -> None:
    """The parent holds the other end of standard input. `first` is called once that has closed."""

    def wait() -> None:
        while os.read(0, 1):
            pass
        first()
        os._exit(status)

    threading.Thread(target=wait, daemon=True).start()
