import os
from contextlib import closing

import pytest
import torch

from greenroom.shm.segment import new_segment
from greenroom.shm.tensors import share_tensors


def test_an_interrupted_fill_is_done_again_and_a_whole_one_is_kept():
    tensors = {"a": torch.randn(3, 5).bfloat16(), "b": torch.arange(7, dtype=torch.int32)}

    def interrupted():
        yield "junk", torch.ones(1000)
        raise KeyboardInterrupt

    with closing(new_segment("test")) as segment:
        with pytest.raises(KeyboardInterrupt):
            share_tensors(segment, interrupted())
        share_tensors(segment, tensors.items())
        torch.testing.assert_close(share_tensors(segment, interrupted()), tensors, rtol=0, atol=0)
        with pytest.raises(PermissionError):
            os.pwrite(segment.fileno(), b"x", 0)
