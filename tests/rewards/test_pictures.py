"""The images that users' functions give back."""

import PIL.Image

from raytune_llm.data.images.access import ImageAccess
from raytune_llm.rewards.pictures import as_data_uri


def test_a_replys_image_is_turned_upright(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn from how it is stored
    PIL.Image.new("RGB", (40, 20)).save(tmp_path / "photo.jpg", exif=exif)
    with PIL.Image.open(tmp_path / "photo.jpg") as photo:
        assert ImageAccess().load(as_data_uri(photo)).size == (20, 40)
