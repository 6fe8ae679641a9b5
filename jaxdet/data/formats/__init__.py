"""Readers and writers of the VOC, COCO and YOLO annotation formats."""
