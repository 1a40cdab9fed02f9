// Package bench measures the library beside the bare engines and its peers. Each
// row alternates between the two on the same work and gives their ratio, since a
// shared machine's absolute times say little. `make bench` prints the table, and
// writes it as JSON. With -short the sizes are tiny, and only show that it runs.
package bench
