"""The usual names of a caption table's fields, in lower case. Of several in one row, the first counts."""


def _names(words: str) -> tuple[str, ...]:
    return tuple(words.split())


CAPTIONS = _names("text txt caption captions sentences sentences_raw raw comment description alt_text alt")
ANSWERS = _names("completion response output answer solution")
IMAGES = _names(
    "images image jpg jpeg png webp gif bmp tif tiff avif img image_bytes image_data file_name file_names "
    "image_file_name image_file_names image_path img_path image_file image_name filename filepath file_path path file"
)
IMAGE_URLS = _names("image_url img_url imageurl image_link coco_url url")
