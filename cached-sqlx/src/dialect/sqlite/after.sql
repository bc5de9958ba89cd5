  INSERT INTO cached_changes (source, changed, images)
  SELECT {source}, (SELECT {changed}), (SELECT {images})
  FROM {stand_ins};
