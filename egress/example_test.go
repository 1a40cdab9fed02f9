package egress_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/sandbox/sandbox/egress"
)

// The guest holds a placeholder. The host that the secret is bound to gets the real
// value, and cannot show it to the guest.
func ExampleNew() {
	api := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Println("the API got:", r.Header.Get("Authorization"))
		fmt.Fprint(w, "you sent ", r.Header.Get("Authorization"))
	})
	gateway, err := egress.New(egress.Policy{
		Allow:  []string{"api.example"},
		Routes: []egress.Route{{Host: "api.example", Handler: api}},
		Secrets: []egress.Secret{{
			Name: "API_KEY", For: []string{"api.example"},
			Source: egress.Func(func(context.Context) (string, error) { return "dummy-key", nil }),
		}},
	}, egress.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer gateway.Close()

	// This client stands for a guest.
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(gateway.Identity().Certificate())
	client := &http.Client{Transport: &http.Transport{
		DialContext: gateway.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots},
	}}
	request, _ := http.NewRequest(http.MethodGet, "https://api.example/", nil)
	request.Header.Set("Authorization", "Bearer "+gateway.Env()["API_KEY"])
	response, err := client.Do(request)
	if err != nil {
		fmt.Println(err)
		return
	}
	defer response.Body.Close()
	answer, _ := io.ReadAll(response.Body)
	fmt.Println("the guest got:", string(answer))
	// Output:
	// the API got: Bearer dummy-key
	// the guest got: you sent Bearer *********
}

func ExamplePolicy_Allows() {
	policy := egress.Policy{Allow: []string{"*.mirror.example"}, Deny: []string{"old.mirror.example"}}
	fmt.Println(policy.Allows("files.mirror.example", 443))
	fmt.Println(policy.Allows("files.mirror.example", 22))
	fmt.Println(policy.Allows("old.mirror.example", 443))
	// Output:
	// true
	// false
	// false
}
