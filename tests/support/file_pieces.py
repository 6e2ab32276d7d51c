from ebmdsl.data.formats.by_suffix import read_chunks


def pieces_of(model, path, reading, size=None):
    """A file as runs of samples, each of about `size` characters; by default as one."""
    return read_chunks(path, model.engine.packer(reading.bind, None), reading, size)
