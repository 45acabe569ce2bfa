//! Detections as the files of labelling tools and spreadsheets.
