SELECT '"' || replace(name, '"', '""') || '"', sql FROM sqlite_master WHERE type = 'view'
