//! Turns a failure into a status and a message.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use sqlx::error::ErrorKind;

pub struct ApiError(StatusCode, String);

impl ApiError {
    pub fn not_found() -> Self {
        Self(StatusCode::NOT_FOUND, "no such product".into())
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, message.into())
    }
}

impl From<sqlx::Error> for ApiError {
    fn from(error: sqlx::Error) -> Self {
        let (status, message) = match error.as_database_error().map(|error| error.kind()) {
            Some(ErrorKind::UniqueViolation) => (StatusCode::CONFLICT, "that slug is taken"),
            Some(ErrorKind::ForeignKeyViolation) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "no such brand or category")
            }
            Some(ErrorKind::CheckViolation) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "the slug and the name cannot be empty")
            }
            _ => {
                tracing::error!("a query failed: {error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "the database failed")
            }
        };
        Self(status, message.into())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}
