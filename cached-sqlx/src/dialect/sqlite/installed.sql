SELECT '"' || replace(tbl_name, '"', '""') || '"', name, sql FROM sqlite_master
WHERE type = 'trigger' AND name GLOB 'cached*' AND name <> 'cached_changes_prune'
UNION ALL
SELECT 'main', name, '' FROM sqlite_master WHERE name GLOB 'cached*' AND (type = 'table' OR name = 'cached_changes_prune')
