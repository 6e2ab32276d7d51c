from ebmdsl.data.formats.by_suffix import pieces


def pieces_of(model, path, reading, size=None):
    """A file as runs of samples, each of about `size` characters; by default as one."""
    return pieces(path, model.engine.packer(reading.bind, None), reading, size)
