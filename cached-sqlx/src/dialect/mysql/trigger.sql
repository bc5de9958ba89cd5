BEGIN
  DECLARE cached_changed, cached_images LONGTEXT CHARACTER SET utf8mb4;
  DECLARE cached_is_needless BOOLEAN DEFAULT FALSE;
  DECLARE EXIT HANDLER FOR 1146 BEGIN END;
  BEGIN
    DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN END;
    SET cached_is_needless = {unless};
    SET cached_images = {images};
    SET cached_changed = {changed};
  END;
  IF NOT cached_is_needless THEN
    INSERT INTO cached_changes (source, changed, images) VALUES ({source}, cached_changed, cached_images);
  END IF;
END
