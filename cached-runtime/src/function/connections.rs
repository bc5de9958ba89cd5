//! Guesses from a type's name whether it is a database connection, for any database crate.

/// How the names of connections and transactions end.
const ENDINGS: [&str; 8] = [
    "Connection",
    "Conn",
    "ConnectionTrait",
    "Transaction",
    "Txn",
    "Tx",
    "ClientSession",
    "DatabaseExecutor",
];

/// SeaORM's pool.
const POOL_NAMED_AS_A_CONNECTION: &str = "::DatabaseConnection";

/// Types whose type arguments only say what they hand out or carry.
const CARRIERS: [&str; 4] = ["Pool<", "Sender<", "Receiver<", "Collection<"];

/// Whether this type is a connection or a transaction, or wraps one. A pool is neither.
pub(crate) fn is_connection(name: &str) -> bool {
    let mut depth_in_carrier = 0;
    for piece in name.split_inclusive(|c: char| !c.is_alphanumeric() && !"_:".contains(c)) {
        let is_carrier = CARRIERS.iter().any(|carrier| piece.ends_with(carrier));
        if is_carrier || (depth_in_carrier > 0 && piece.ends_with('<')) {
            depth_in_carrier += 1;
        } else if depth_in_carrier > 0 {
            depth_in_carrier -= usize::from(piece.ends_with('>'));
        } else {
            let path = piece.trim_end_matches(|c: char| !c.is_alphanumeric());
            let is_named_so = ENDINGS.iter().any(|ending| path.ends_with(ending));
            if is_named_so
                && !path.ends_with(POOL_NAMED_AS_A_CONNECTION)
                && !path.starts_with("redis::")
            {
                return true;
            }
        }
    }
    false
}

/// Whether a writer that is given these types may be inside its caller's transaction. A wrong "yes"
/// costs only some repeats, so any `&mut` to a type outside the standard library counts.
#[doc(hidden)]
pub fn may_commit_later(types: &[&str]) -> bool {
    let is_foreign = |referent: &str| {
        let is_std = ["alloc::", "core::", "std::"].iter().any(|std| referent.starts_with(std));
        !is_std && referent.contains("::")
    };
    types.iter().any(|name| is_connection(name) || name.split("&mut ").skip(1).any(is_foreign))
}

#[cfg(test)]
mod tests {
    use super::is_connection;

    #[test]
    fn connections_are_told_from_pools_and_other_types() {
        for name in [
            "&mut sqlx_postgres::connection::PgConnection",
            "&mut sqlx_core::pool::connection::PoolConnection<sqlx_postgres::database::Postgres>",
            "&sea_orm::database::transaction::DatabaseTransaction",
            "sea_orm::database::executor::DatabaseExecutor<'_>",
            "core::option::Option<&mut mysql_async::conn::Conn>",
            "(bb8::api::Pool<app::Manager<app::Tls>>, &tokio_postgres::transaction::Transaction<'_>)",
        ] {
            assert!(is_connection(name), "{name}");
        }
        for name in [
            "&sqlx_core::pool::Pool<sqlx_postgres::database::Postgres>",
            "&sea_orm::database::db_connection::DatabaseConnection",
            "alloc::sync::Arc<sea_orm::database::db_connection::DatabaseConnection>",
            "&r2d2::Pool<diesel::r2d2::ConnectionManager<diesel::pg::connection::PgConnection>>",
            "&mut app::Repository",
            "tokio::sync::mpsc::unbounded::UnboundedSender<app::Transaction>",
            "redis::aio::multiplexed_connection::MultiplexedConnection",
            "&app::transaction::Service",
        ] {
            assert!(!is_connection(name), "{name}");
        }
    }
}
