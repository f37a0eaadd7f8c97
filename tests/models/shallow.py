"""CAM++ and ResNet50 with few blocks: the time that tracing takes follows the depth, whatever the width."""


def make_shallow(patch):
    from mpitrain.models import campplus, resnet

    patch.setattr(campplus, "BLOCKS", ((2, 1), (1, 2)))
    patch.setattr(campplus, "SEGMENT_FRAMES", 6)
    patch.setitem(resnet.BOTTLENECK, "resnet50", (2, 1))
