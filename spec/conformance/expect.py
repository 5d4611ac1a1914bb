"""What the cases' programs share."""

from onyx_vm import files, sleep


class raises:
    """The block must raise exactly `kind`, with `words` in its message. The error is then `.error`."""

    def __init__(self, kind, words=""):
        self.kind, self.words = kind, words

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        assert kind is self.kind and self.words in str(error), f"expected {self.kind}, and got {error!r}"
        self.error = error
        return True


async def appears(path):
    while not await files.glob(path):
        await sleep(0.02)
