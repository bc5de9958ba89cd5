-- For when nobody follows. A trigger cannot prune, since any read in one waits for other writers' rows.
CREATE EVENT cached_changes_prune ON SCHEDULE EVERY 1 MINUTE DO CALL cached_changes_prune(500, @more)
