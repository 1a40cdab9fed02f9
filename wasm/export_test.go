package wasm

import (
	"fmt"
	"os"
)

// BreakWorker is a variable that makes this test binary exit before it can become a worker, as a package of the
// calling program might.
const BreakWorker = "WASM_TEST_EXIT_EARLY"

var _ = func() bool {
	if os.Getenv(BreakWorker) != "" {
		fmt.Println("the database is locked")
		os.Exit(1)
	}
	return true
}()
