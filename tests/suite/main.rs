//! The library as its users see it: one module for each promise or feature, in one binary so
//! that it links once.

#[macro_use]
mod world;

mod signatures;
