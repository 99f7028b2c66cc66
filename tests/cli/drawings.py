from PIL import Image

BANNER = (170, 20, 20)


def has_banner(path):
    with Image.open(path) as picture:
        return picture.getpixel((0, picture.height - 1)) == BANNER
