  INSERT INTO cached_changes (source, images)
  SELECT {source}, (SELECT json_group_array(json_object({entries})) FROM {table} AS other WHERE {condition})
  FROM {stand_ins}
  WHERE EXISTS (SELECT 1 FROM {table} AS other WHERE {condition});
