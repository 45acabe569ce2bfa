//! Detections as labelme, YOLO and CSV files.
