package audit_test

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/sandbox/sandbox/audit"
)

// Whoever verifies needs only a bundle, from [Store.Export], and the key from [Store.PublicKey].
func Example() {
	bundle, err := os.ReadFile("testdata/v1/valid-ended.jsonl")
	check(err)
	publicKey, err := os.ReadFile("testdata/v1/keys.pem")
	check(err)
	keys, err := audit.ParseKeys(publicKey)
	check(err)

	report, err := audit.Verify(bytes.NewReader(bundle), audit.Trust{Keys: keys})
	check(err)
	fmt.Println("trusted:", report.Trusted, "records:", report.Head.Records, "denials:", report.Denials)

	forged := bytes.Replace(bundle, []byte("denied"), []byte("allowed"), 1)
	_, err = audit.Verify(bytes.NewReader(forged), audit.Trust{Keys: keys})
	fmt.Println("tampered with:", errors.Is(err, audit.ErrTampered))
	// Output:
	// trusted: true records: 6 denials: 2
	// tampered with: true
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
