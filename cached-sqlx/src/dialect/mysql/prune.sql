CREATE PROCEDURE cached_changes_prune(newest BIGINT, patience BIGINT, OUT has_more BOOLEAN)
MODIFIES SQL DATA
pruning: BEGIN
  -- It may run in a writer's transaction. So it makes only locking reads, which start no snapshot,
  -- waits for no row, and keeps away from the end of the table, where others insert.
  DECLARE first_id, last_id, next_id, next_made BIGINT;
  DECLARE previous_id, deleted BIGINT DEFAULT 0;
  DECLARE CONTINUE HANDLER FOR NOT FOUND SET next_id = NULL;
  SET has_more = FALSE;
  -- With that setting, a locking read could abort the writer.
  IF newest IS NULL OR newest <= 256 /*M! OR patience > 0 AND EXISTS (SELECT 1 FROM information_schema.session_variables
    WHERE variable_name = 'INNODB_SNAPSHOT_ISOLATION' AND variable_value = 'ON') */ THEN
    LEAVE pruning;
  END IF;
  -- A row goes only if the next one is old too, since an idle follower's cursor rests on the last.
  scan: WHILE deleted < 512 DO
    SELECT id, made INTO next_id, next_made FROM cached_changes
    WHERE id > previous_id AND id < newest - 256 ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF next_id IS NULL OR next_made > {now} - 300000 - GREATEST(patience, 0) THEN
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
  SET has_more = deleted = 512;
END
