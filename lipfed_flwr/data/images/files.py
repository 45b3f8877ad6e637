from lipfed_flwr.data.images.decoding import sound_rows as sound_rows
from lipfed_flwr.data.images.pictures import find_images as find_images
