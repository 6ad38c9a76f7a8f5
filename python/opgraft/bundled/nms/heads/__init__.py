"""NVIDIA's plugins for the heads of Caffe and TensorFlow detectors: they decode boxes for NMS.

Their constants are those in the source of TensorRT 8.6.
"""
