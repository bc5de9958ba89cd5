CREATE TRIGGER IF NOT EXISTS cached_changes_prune AFTER INSERT ON cached_changes WHEN NEW.id % 256 = 0 BEGIN
  -- The last of the old rows stays, since an idle follower's cursor rests on it.
  DELETE FROM cached_changes WHERE id < (
    SELECT max(id) FROM (SELECT id, made FROM cached_changes ORDER BY id LIMIT 1024) WHERE made < NEW.made - 300000
  );
END
