//! Setting a host up, as its administrator does.
