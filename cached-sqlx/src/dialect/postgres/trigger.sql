
-- Column types {types}. Open connections need a new function when those change.
DECLARE
  changed_columns text;
  row_images text;
BEGIN
  -- This block writes nothing, so it takes no subtransaction id.
  BEGIN
    IF TG_OP = 'INSERT' THEN
      row_images := {inserted};
    ELSIF TG_OP = 'DELETE' THEN
      row_images := {deleted};
    ELSIF TG_OP = 'UPDATE' THEN
      row_images := {updated};
      changed_columns := array_to_string(ARRAY[
        {changed}]::text[], ' ');
    END IF;
  EXCEPTION WHEN OTHERS THEN
    -- A column has gone, or has changed its type. With no images, the whole table counts as changed.
    changed_columns := NULL;
  END;
  IF has_table_privilege(to_regclass({log_name}), 'INSERT') THEN
    INSERT INTO {log} (source, changed, images) VALUES ({source}, changed_columns, row_images);
    -- For when nobody follows. A serializable transaction could fail for having read the log.
    IF date_part('microseconds', clock_timestamp())::integer % 251 = 0
      AND current_setting('transaction_isolation') <> 'serializable' THEN
      BEGIN
        PERFORM {prune}('1 minute', 1000);
      EXCEPTION WHEN OTHERS THEN
        NULL;
      END;
    END IF;
  END IF;
  RETURN NULL;
END
