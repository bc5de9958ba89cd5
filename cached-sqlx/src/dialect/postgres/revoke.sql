FOR role IN
  SELECT 'PUBLIC' UNION SELECT grantee::regrole::text FROM {catalog}, aclexplode({prefix}acl)
  WHERE oid = {name}::{id} AND grantee NOT IN (0, {prefix}owner)
LOOP
  EXECUTE format('REVOKE ALL ON {class} %s FROM %s', {name}, role);
END LOOP;
