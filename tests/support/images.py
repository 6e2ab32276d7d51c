"""Reading one image by itself."""

from ebmdsl.data.formats import image


def read_image(path, field, labels):
    return image.read_all([image.Wanted(path, field, labels)])[0]
