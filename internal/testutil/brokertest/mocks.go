// Package brokertest starts servers for brokers to log in to: real ones, and mocks for the conformance suite, which
// must run on machines that lack those.
package brokertest

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// The credentials that the servers accept.
const (
	Password  = "dummy-database-password"
	KeyID     = "DUMMYACCESSKEYID0001"
	SecretKey = "dummy-aws-secret-key"
)

// Credentials gives KeyID and SecretKey.
var Credentials = aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
	return aws.Credentials{AccessKeyID: KeyID, SecretAccessKey: SecretKey}, nil
})

// Fixed returns a source that always gives value.
func Fixed(value string) egress.Source {
	return egress.Func(func(context.Context) (string, error) { return value, nil })
}

func listen(t testing.TB) net.Listener {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return listener
}

// serveEach calls serve for each connection, until the test ends.
func serveEach(t testing.TB, listener net.Listener, serve func(net.Conn)) {
	var serving sync.WaitGroup
	t.Cleanup(func() {
		listener.Close()
		serving.Wait()
	})
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { conn.Close() })()
				serve(conn)
			})
		}
	})
}

// MockPostgres starts db.test:5432. It takes Password by SCRAM, and answers each query with the user's name as its tag.
func MockPostgres(t testing.TB) egress.Route {
	certificate, listener := webtest.NewCertificate(t, "db.test"), listen(t)
	serveEach(t, listener, func(conn net.Conn) {
		_, _ = io.CopyN(io.Discard, conn, 8) // the request for TLS; a failure shows below
		_, _ = conn.Write([]byte("S"))
		secure := tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{certificate.TLS}})
		backend := pgproto3.NewBackend(secure, secure)
		message, _ := backend.ReceiveStartupMessage()
		startup, ok := message.(*pgproto3.StartupMessage)
		if !ok || !checkSCRAM(backend) {
			return
		}
		backend.Send(&pgproto3.AuthenticationOk{})
		for {
			backend.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
			if _, ok := ask(backend, 0).(*pgproto3.Query); !ok {
				return
			}
			backend.Send(&pgproto3.CommandComplete{CommandTag: []byte(startup.Parameters["user"])})
		}
	})
	return egress.Route{Host: "db.test:5432", Address: listener.Addr().String(), RootCAs: certificate.Roots}
}

// ask sends what is pending, and returns the client's answer, or nil.
func ask(backend *pgproto3.Backend, authType uint32) pgproto3.FrontendMessage {
	_ = errors.Join(backend.SetAuthType(authType), backend.Flush()) // a failure shows in the answer
	message, _ := backend.Receive()
	return message
}

func checkSCRAM(backend *pgproto3.Backend) bool {
	backend.Send(&pgproto3.AuthenticationSASL{AuthMechanisms: []string{"SCRAM-SHA-256"}})
	first, ok := ask(backend, pgproto3.AuthTypeSASL).(*pgproto3.SASLInitialResponse)
	if !ok {
		return false
	}
	_, opening, _ := strings.Cut(string(first.Data), ",,")
	_, nonce, _ := strings.Cut(opening, "r=")
	challenge := "r=" + nonce + "server,s=c2FsdA==,i=4096"
	backend.Send(&pgproto3.AuthenticationSASLContinue{Data: []byte(challenge)})
	final, ok := ask(backend, pgproto3.AuthTypeSASLContinue).(*pgproto3.SASLResponse)
	if !ok {
		return false
	}
	answer, proof, _ := strings.Cut(string(final.Data), ",p=")
	transcript := opening + "," + challenge + "," + answer
	salted, _ := pbkdf2.Key(sha256.New, Password, []byte("salt"), 4096, sha256.Size) // the sizes are valid
	clientKey := mac(salted, "Client Key")
	stored := sha256.Sum256(clientKey)
	subtle.XORBytes(clientKey, clientKey, mac(stored[:], transcript))
	verifier := base64.StdEncoding.EncodeToString(mac(mac(salted, "Server Key"), transcript))
	backend.Send(&pgproto3.AuthenticationSASLFinal{Data: []byte("v=" + verifier)})
	return proof == base64.StdEncoding.EncodeToString(clientKey)
}

func mac(key []byte, text string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

// MockSSH starts git.test:22. It lets in the holder of privateKey, and answers each command with that command.
func MockSSH(t testing.TB) (_ egress.Route, privateKey, knownHostsFile string) {
	_, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	signer, signerErr := ssh.NewSignerFromKey(key)
	block, err := ssh.MarshalPrivateKey(key, "")
	knownHostsFile = filepath.Join(t.TempDir(), "known_hosts")
	line := knownhosts.Line([]string{"git.test"}, signer.PublicKey())
	require.NoError(t, errors.Join(signerErr, err, os.WriteFile(knownHostsFile, []byte(line), 0o600)))

	config := new(ssh.ServerConfig)
	config.PublicKeyCallback = func(_ ssh.ConnMetadata, offered ssh.PublicKey) (*ssh.Permissions, error) {
		if !bytes.Equal(offered.Marshal(), signer.PublicKey().Marshal()) {
			return nil, errors.New("another key")
		}
		return &ssh.Permissions{}, nil
	}
	config.AddHostKey(signer)
	listener := listen(t)
	serveEach(t, listener, func(conn net.Conn) {
		if _, channels, requests, err := ssh.NewServerConn(conn, config); err == nil {
			go ssh.DiscardRequests(requests)
			for offer := range channels {
				echoCommand(offer)
			}
		}
	})
	route := egress.Route{Host: "git.test:22", Address: listener.Addr().String()}
	return route, string(pem.EncodeToMemory(block)), knownHostsFile
}

func echoCommand(offer ssh.NewChannel) {
	channel, requests, err := offer.Accept()
	if err != nil {
		return
	}
	defer channel.Close()
	if request := <-requests; request != nil && request.Type == "exec" {
		_ = request.Reply(true, nil) // the client sees any failure
		_, _ = channel.Write(request.Payload[4:])
		_, _ = channel.SendRequest("exit-status", false, make([]byte, 4))
	}
}

var signedHeaders = regexp.MustCompile(`/([\w-]+)/([\w-]+)/aws4_request, SignedHeaders=([^,]+)`)

// MockAWS starts aws.test. It answers a request that is signed with SecretKey with its Authorization and its body.
func MockAWS(t testing.TB) egress.Route {
	return webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a part of it has another hash
		parts := signedHeaders.FindStringSubmatch(r.Header.Get("Authorization"))
		at, err := time.Parse("20060102T150405Z", r.Header.Get("X-Amz-Date"))
		if parts == nil || err != nil {
			http.Error(w, "unsigned", http.StatusUnauthorized)
			return
		}
		again, names := r.Clone(r.Context()), strings.Split(parts[3], ";")
		maps.DeleteFunc(again.Header, func(name string, _ []string) bool {
			return !slices.Contains(names, strings.ToLower(name))
		})
		if !slices.Contains(names, "content-length") {
			again.ContentLength = 0
		}
		key, _ := Credentials(r.Context()) // it never fails
		hash := fmt.Sprintf("%x", sha256.Sum256(body))
		err = v4.NewSigner().SignHTTP(r.Context(), key, again, hash, parts[2], parts[1], at)
		if err != nil || again.Header.Get("Authorization") != r.Header.Get("Authorization") {
			http.Error(w, "wrongly signed", http.StatusUnauthorized)
			return
		}
		fmt.Fprintf(w, "%s\n%s", r.Header.Get("Authorization"), body)
	}), "aws.test").Routes()[0]
}
