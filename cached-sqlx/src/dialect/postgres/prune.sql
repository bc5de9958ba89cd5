
DECLARE
  here text := {home};
  state record;
  deleted integer;
  last xid8;
BEGIN
  IF EXISTS (SELECT FROM {state} WHERE home = here AND due > clock_timestamp() - patience)
    OR NOT pg_try_advisory_xact_lock(hashtext(here), 1667326824) THEN
    RETURN false;
  END IF;
  SELECT * INTO state FROM {state} WHERE home = here;
  IF NOT FOUND THEN
    DELETE FROM {state} WHERE home <> here;
    INSERT INTO {state} VALUES (here, clock_timestamp(), pg_current_snapshot(), pg_current_snapshot(),
      clock_timestamp() + '5 minutes');
    RETURN false;
  END IF;
  IF state.due > clock_timestamp() - patience THEN
    RETURN false;
  END IF;
  IF state.resume_at IS NULL THEN
    UPDATE {state} SET pruned = next, next = pg_current_snapshot(), resume_at = '0'
    WHERE home = here RETURNING * INTO state;
  END IF;
  WITH gone AS (
    DELETE FROM {log} WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM {log}
      WHERE xid >= state.resume_at AND xid < pg_snapshot_xmax(state.pruned) AND pg_visible_in_snapshot(xid, state.pruned)
      ORDER BY xid LIMIT most))
    RETURNING xid
  )
  SELECT count(*), max(xid::text::bigint)::text::xid8 INTO deleted, last FROM gone;
  IF deleted = most THEN
    UPDATE {state} SET resume_at = last WHERE home = here;
  ELSE
    UPDATE {state} SET resume_at = NULL, due = clock_timestamp() + '5 minutes' WHERE home = here;
  END IF;
  RETURN deleted = most;
END
