CREATE PROCEDURE cached_changes_prune(batches INTEGER, OUT has_more BOOLEAN)
MODIFIES SQL DATA
BEGIN
  -- It waits for no row, and keeps away from the end of the table, where writers insert.
  DECLARE newest, first_id, last_id, next_id, next_made, previous_id, deleted BIGINT;
  DECLARE CONTINUE HANDLER FOR NOT FOUND SET next_id = NULL;
  SET has_more = TRUE;
  WHILE has_more AND batches > 0 DO
    SELECT MAX(id) INTO newest FROM cached_changes;
    SET first_id = NULL, previous_id = 0, deleted = 0;
    START TRANSACTION;
    -- A row goes only if the next one is old too, since an idle follower's cursor rests on the last.
    scan: WHILE deleted < 1000 DO
      SELECT id, made INTO next_id, next_made FROM cached_changes
      WHERE id > previous_id AND id < newest - 256 ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED;
      IF next_id IS NULL OR next_made > {now} - 300000 THEN
        LEAVE scan;
      END IF;
      IF previous_id > 0 THEN
        DELETE FROM cached_changes WHERE id = previous_id;
        SET first_id = COALESCE(first_id, previous_id), last_id = previous_id, deleted = deleted + 1;
      END IF;
      SET previous_id = next_id;
    END WHILE;
    -- A follower that had not read all of these starts afresh.
    IF deleted > 0 THEN
      INSERT INTO cached_changes (source, changed) VALUES (0, CONCAT(first_id, ' ', last_id));
    END IF;
    COMMIT;
    SET has_more = deleted = 1000, batches = batches - 1;
  END WHILE;
END
