package audit_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/sandbox/sandbox/audit"
)

// A manager does the writing for each of its sandboxes. Whoever verifies needs only the bundle and the public key.
func Example() {
	dir, err := os.MkdirTemp("", "audit-")
	check(err)
	defer os.RemoveAll(dir)
	store, err := audit.Open(dir, audit.Options{})
	check(err)

	run, err := store.Create("job-1")
	check(err)
	_, err = run.Append(
		audit.Record{Action: audit.Action{Kind: audit.Command, Args: []string{"make", "test"}}, Verdict: audit.Allowed},
		audit.Record{Action: audit.Action{Kind: audit.Connection, Host: "other.example", Port: 443}, Verdict: audit.Denied},
	)
	check(err)
	check(run.Close("it has finished"))

	var bundle bytes.Buffer
	check(store.Export(context.Background(), "job-1", &bundle))

	keys, err := audit.ParseKeys(store.PublicKey())
	check(err)
	report, err := audit.Verify(bytes.NewReader(bundle.Bytes()), audit.Trust{Keys: keys})
	check(err)
	fmt.Println("trusted:", report.Trusted, "records:", report.Head.Records, "denials:", report.Denials)

	forged := bytes.Replace(bundle.Bytes(), []byte("denied"), []byte("allowed"), 1)
	_, err = audit.Verify(bytes.NewReader(forged), audit.Trust{Keys: keys})
	fmt.Println("tampered with:", errors.Is(err, audit.ErrTampered))
	// Output:
	// trusted: true records: 3 denials: 1
	// tampered with: true
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
