// Fetch is the conformance suite's HTTP client: fetch URL [HEADER VALUE]. It
// expands environment variables in VALUE, posts its input unless the input is
// empty, and prints the response's status code and body.
package main

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
)

// clients has what to use in place of fetch for other schemes than HTTP's.
var clients = map[string]func(url string, args []string) error{}

func main() {
	scheme, _, _ := strings.Cut(os.Args[1], ":")
	client := clients[scheme]
	if client == nil {
		client = fetch
	}
	if err := client(os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func fetch(url string, header []string) error {
	body, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	req, err := http.NewRequest(http.MethodGet, url, bytes.NewReader(body))
	if err != nil {
		return err
	}
	if len(body) > 0 {
		req.Method = http.MethodPost
	}
	if len(header) == 2 {
		req.Header.Set(header[0], os.ExpandEnv(header[1]))
	}
	return send(req)
}

func send(req *http.Request) error {
	response, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	fmt.Print(response.StatusCode, " ")
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}
