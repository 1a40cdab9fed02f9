package install

import (
	"context"
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/sandbox/sandbox/internal/text/decode"
)

var errAbsent = errors.New("there is no such release")

// download writes what is at address to path, and returns its SHA-512. That must be wantedSum or, if that is empty, the
// sum that is published beside the file.
func download(ctx context.Context, path, address, wantedSum string) (sum string, _ error) {
	body, err := get(ctx, address)
	if err != nil {
		return "", err
	}
	defer body.Close()
	hash := sha512.New()
	if err := writeProgram(path, io.TeeReader(io.LimitReader(body, maxSize), hash)); err != nil {
		return "", err
	}
	if wantedSum == "" {
		if wantedSum, err = publishedSum(ctx, address+".sha512"); err != nil {
			return "", fmt.Errorf("the download cannot be verified: %s", err.Error()) // which is not errAbsent
		}
	}
	sum = hex.EncodeToString(hash.Sum(nil))
	if !strings.EqualFold(sum, strings.TrimSpace(wantedSum)) {
		return "", fmt.Errorf("the download has the SHA-512 %.16s..., and should have %.16q...; nothing was installed",
			sum, wantedSum)
	}
	return sum, nil
}

// publishedSum reads a file in the form of sha512sum.
func publishedSum(ctx context.Context, address string) (string, error) {
	body, err := get(ctx, address)
	if err != nil {
		return "", err
	}
	defer body.Close()
	text, err := io.ReadAll(io.LimitReader(body, 1<<10))
	sum, _, _ := strings.Cut(decode.Text(text), " ")
	return sum, err
}

// get returns the body of what is at address.
func get(ctx context.Context, address string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	response, err := (&http.Client{Transport: secureTransport{}}).Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	response.Body.Close()
	if response.StatusCode == http.StatusNotFound {
		return nil, fmt.Errorf("%w at %s", errAbsent, request.URL.Redacted())
	}
	return nil, fmt.Errorf("%s answered %d", request.URL.Redacted(), response.StatusCode)
}

// A secureTransport refuses plain HTTP off loopback, after a redirect too. The sum comes the same way as the program,
// so only TLS says that both are the makers'.
type secureTransport struct{}

func (secureTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	host := request.URL.Hostname()
	if request.URL.Scheme != "https" && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return nil, errors.New("only a mirror on loopback may use plain HTTP")
	}
	return http.DefaultTransport.RoundTrip(request)
}
