// Package bench measures the library beside the bare engines. Each benchmark
// alternates between the two and reports their ratio, since a shared machine's
// absolute times say little. Run them with `make bench`.
package bench
