"""The record, token, array and image formats of `mf.read`."""

from meshfeed.formats.array_record import ArrayRecord
from meshfeed.formats.flat_tokens import FlatTokens
from meshfeed.formats.image_folder import ImageFolder
from meshfeed.formats.megatron import Megatron
from meshfeed.formats.numpy_arrays import Npy, Npz
from meshfeed.formats.protocol import Format, Layout
from meshfeed.formats.tfds import Tfds
from meshfeed.formats.tfrecord import TFRecord
from meshfeed.formats.webdataset import WebDataset

FORMATS: tuple[type[Format], ...] = (Megatron, FlatTokens, Npy, Npz, TFRecord, ArrayRecord, WebDataset)
LAYOUTS: tuple[Layout, ...] = (Tfds(), ImageFolder())
