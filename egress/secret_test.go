package egress

import (
	"bufio"
	"compress/gzip"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const realValue, otherValue = "dummy-real-value", "dummy-other-value"

var masked = strings.Repeat("*", len(realValue))

func keyedPolicy() Policy {
	return Policy{Allow: []string{"api.test", "git.test"}, Secrets: []Secret{
		{Name: "KEY", For: []string{"api.test:80,443"}, Source: Env("HOST_KEY")},
		{Name: "GIT", For: []string{"GET git.test/team/*"}, Headers: []string{"private-token"}, Source: Env("HOST_GIT")},
	}}
}

// newKeyedWorld ends by checking that no event holds a secret.
func newKeyedWorld(t *testing.T) (w *world, placeholder string) {
	t.Setenv("HOST_KEY", realValue)
	t.Setenv("HOST_GIT", otherValue)
	w = newWorld(t, keyedPolicy())
	t.Cleanup(func() {
		require.NoError(t, w.Close())
		assert.NotContains(t, fmt.Sprint(w.events), "dummy-")
	})
	return w, w.Env()["KEY"]
}

// record has the world keep each request's header and body, as the server got them.
func (w *world) record() <-chan string {
	got := make(chan string, 100)
	w.serve(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		got <- fmt.Sprint(r.Header, string(body))
	})
	return got
}

func basic(login string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(login)) }

func TestASecretIsInjectedWhereItIsBound(t *testing.T) {
	w, key := newKeyedWorld(t)
	got := w.record()
	for _, c := range []struct{ url, header, sent, want string }{
		{"https://api.test", "Authorization", "Bearer " + key, "Bearer " + realValue},
		{"https://api.test", "X-Api-Key", key, realValue},
		{"https://api.test", "Authorization", basic("x:" + key), basic("x:" + realValue)},
		{"https://git.test/team/repo", "Private-Token", w.Env()["GIT"], otherValue},
	} {
		for _, http2 := range []bool{false, true} {
			require.Equal(t, http.StatusOK,
				w.send(w.client(http2), w.request(http.MethodGet, c.url, nil, c.header, c.sent)).StatusCode)
			assert.Contains(t, <-got, c.header+":["+c.want+"]")
		}
	}
	assert.Equal(t, []string{"KEY"}, w.seen(Request)[0].Secrets)
}

func TestASecretGoesNowhereElse(t *testing.T) {
	w, key := newKeyedWorld(t)
	got, git := w.record(), w.Env()["GIT"]
	for _, c := range [][]string{
		{"http://api.test", "Authorization", key},
		{"https://api.test", "User-Agent", key},
		{"https://api.test", "Cookie", basic(key)},
		{"https://api.test", key, "as a name"},
		{"https://api.test/" + key}, {"https://api.test/?key=%73" + key[1:]},
		{"https://git.test/team/repo", "Authorization", key},
		{"https://git.test/team/repo", "Authorization", git},
		{"https://git.test/other/repo", "Private-Token", git},
		{"https://git.test/team/%2e%2e/other", "Private-Token", git},
	} {
		w.requireDenied(w.get(c[0], c[1:]...), MisplacedPlaceholder)
	}
	for _, c := range [][]string{
		{"https://api.test", "Authorization", realValue}, {"https://git.test", "Authorization", basic("x:" + realValue)},
		{"https://api.test/" + otherValue},
	} {
		w.requireDenied(w.get(c[0], c[1:]...), RealSecret)
	}
	assert.Empty(t, got)
}

func TestAnUnverifiedServerGetsNothing(t *testing.T) {
	w, key := newKeyedWorld(t)
	var err error
	w.authority, err = NewIdentity() // which the gateway does not trust
	require.NoError(t, err)
	got := w.record()
	refusal := w.get("https://api.test", "Authorization", key)
	assert.Equal(t, http.StatusBadGateway, refusal.StatusCode)
	assert.Contains(t, refusal.text, "unknown authority")
	assert.Empty(t, got)
}

func TestBodies(t *testing.T) {
	w, key := newKeyedWorld(t)
	got := w.record()
	post := func(body string) answer {
		return w.send(w.client(true),
			w.request(http.MethodPost, "https://api.test/chat", strings.NewReader(body), "X-Api-Key", key))
	}
	environment := "KEY=" + key + "\nGIT=" + w.Env()["GIT"]
	assert.Equal(t, http.StatusOK, post(environment).StatusCode)
	assert.True(t, strings.HasSuffix(<-got, environment))
	assert.Len(t, w.seen(PlaceholderSeen), 2)

	w.requireDenied(post(strings.Repeat("x", 100_000)+otherValue), RealSecret)
	strict := keyedPolicy()
	strict.Strict = true
	require.NoError(t, w.SetPolicy(strict))
	w.requireDenied(post(environment), MisplacedPlaceholder)
	for len(got) > 0 {
		assert.NotRegexp(t, "xdummy|KEY=sandbox", <-got)
	}
}

func TestSourcesAreReadAtEachUse(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	w := newWorld(t, Policy{Allow: []string{"api.test"}, Secrets: []Secret{
		{Name: "FILE", For: []string{"api.test"}, Source: File(path)},
		{Name: "FUNC", For: []string{"api.test"}, Source: Func(func(context.Context) (string, error) {
			return "", errors.New(realValue)
		})},
	}})
	got := w.record()
	for _, value := range []string{realValue, otherValue} {
		require.NoError(t, os.WriteFile(path, []byte("\ufeff"+value+"\r\n"), 0o600))
		w.get("https://api.test", "X-Api-Key", w.Env()["FILE"])
		assert.Contains(t, <-got, "["+value+"]")
	}
	utf16 := "\xff\xfe" + strings.Join(strings.Split(realValue+"\r\n", ""), "\x00") + "\x00"
	require.NoError(t, os.WriteFile(path, []byte(utf16), 0o600))
	w.get("https://api.test", "X-Api-Key", w.Env()["FILE"])
	assert.Contains(t, <-got, "["+realValue+"]")
	require.NoError(t, os.WriteFile(path, []byte("dummy-two\nlines"), 0o600))
	assert.Contains(t, w.get("https://api.test", "X-Api-Key", w.Env()["FILE"]).text,
		"secret FILE is unavailable: the value has a line break")
	assert.Equal(t, "sandbox: egress to api.test:443 failed: secret FUNC is unavailable: the secret's function failed\n",
		w.get("https://api.test", "X-Api-Key", w.Env()["FUNC"]).text)
}

func TestASecretCanBeBoundLater(t *testing.T) {
	w, key := newKeyedWorld(t)
	require.NoError(t, w.SetPolicy(Policy{Allow: []string{"api.test"}, Secrets: []Secret{{Name: "KEY"}}}))
	got, client := w.record(), w.client(false)
	w.send(client, w.request(http.MethodGet, "https://api.test", nil))
	<-got
	require.NoError(t, w.SetPolicy(keyedPolicy()))
	w.awaitDenial(Revoked)
	w.send(client, w.request(http.MethodGet, "https://api.test", nil, "X-Api-Key", key))
	assert.Contains(t, <-got, realValue)
}

func TestAResponseIsRedacted(t *testing.T) {
	w, key := newKeyedWorld(t)
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		sent := r.Header.Get("Authorization")
		rw.Header().Set("Echo", sent)
		rw.Header().Set(realValue, "as a name")
		rw.WriteHeader(http.StatusEarlyHints)
		rw.Header().Set("Trailer", "Late")
		var body io.Writer = rw
		if encoding := r.URL.Query().Get("encoding"); encoding != "" {
			rw.Header().Set("Content-Encoding", encoding)
			compressed := gzip.NewWriter(rw)
			defer compressed.Close()
			body = compressed
		}
		for _, letter := range sent + " " + realValue {
			_, _ = io.WriteString(body, string(letter))
			_ = http.NewResponseController(rw).Flush()
		}
		rw.Header().Set("Late", sent)
	})
	for _, query := range []string{"", "?encoding=gzip"} {
		for sent, want := range map[string]string{key: masked, basic("x:" + key): "Basic " + strings.Repeat("*", 24)} {
			req := w.request(http.MethodGet, "https://api.test/"+query, nil, "Authorization", sent)
			got := w.send(w.client(true), req.WithContext(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
				Got1xxResponse: func(int, textproto.MIMEHeader) error { return errors.New("an interim response came through") },
			})))
			assert.Equal(t, []string{want + " " + masked, want, want}, []string{
				got.text, got.Header.Get("Echo"), got.Trailer.Get("Late"),
			})
			assert.NotContains(t, strings.ToLower(fmt.Sprint(got.Header)), realValue)
		}
	}
	w.requireDenied(w.get("https://api.test/?encoding=br", "Authorization", key), UnreadableResponse)
}

func TestEventsAndCallsStream(t *testing.T) {
	for kind, message := range map[string]string{
		"text/event-stream": "data: 1\n\n", "application/grpc": "\x00\x00\x00\x00\x02hi",
	} {
		w, key := newKeyedWorld(t)
		// It answers each message before the next is sent.
		w.serve(func(rw http.ResponseWriter, r *http.Request) {
			assert.Equal(t, []any{2, "trailers", realValue}, []any{
				r.ProtoMajor, r.Header.Get("Te"), r.Header.Get("Authorization"),
			})
			rw.Header().Set("Content-Type", kind)
			for next := make([]byte, len(message)); http.NewResponseController(rw).Flush() == nil; _, _ = rw.Write(next) {
				if _, err := io.ReadFull(r.Body, next); err != nil {
					break
				}
			}
			rw.Header().Set(http.TrailerPrefix+"Grpc-Status", "9")
		})
		body, feed := io.Pipe()
		response, err := w.client(true).Do(w.request(http.MethodPost, "https://api.test", body, "Authorization", key,
			"Content-Type", kind, "Te", "trailers"))
		require.NoError(t, err)
		for range 3 {
			_, _ = io.WriteString(feed, message)
			echoed := make([]byte, len(message))
			_, err := io.ReadFull(response.Body, echoed)
			require.NoError(t, err)
			require.Equal(t, message, string(echoed))
		}
		require.NoError(t, feed.Close())
		_, err = bufio.NewReader(response.Body).ReadByte()
		require.ErrorIs(t, err, io.EOF)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, "9", response.Trailer.Get("Grpc-Status"))
	}
}

func TestHTTP2ReachesAServerWithoutIt(t *testing.T) {
	w, key := newKeyedWorld(t)
	w.serve(func(rw http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(rw, r.Proto) }, "http/1.1")
	got := w.get("https://api.test", "Authorization", key)
	assert.Equal(t, []string{"HTTP/2.0", "HTTP/1.1"}, []string{got.Proto, got.text})
}

func TestWebSocket(t *testing.T) {
	w, key := newKeyedWorld(t)
	const goingAway = 4001
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(rw, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover})
		if !assert.NoError(t, err) {
			return
		}
		conn.SetReadLimit(-1)
		for range 2 {
			kind, data, err := conn.Read(t.Context())
			assert.NoError(t, err)
			assert.NoError(t, conn.Write(t.Context(), kind, append(data, r.Header.Get("Authorization")...)))
		}
		_ = conn.Close(goingAway, "done")
	})
	//nolint:bodyclose // the body is the connection
	conn, _, err := websocket.Dial(t.Context(), "wss://api.test", &websocket.DialOptions{
		HTTPClient: w.client(false), HTTPHeader: http.Header{"Authorization": {key}},
		CompressionMode: websocket.CompressionContextTakeover,
	})
	require.NoError(t, err)
	conn.SetReadLimit(-1)
	for kind, data := range map[websocket.MessageType]string{
		websocket.MessageText: "text", websocket.MessageBinary: strings.Repeat("\xff", 1<<20),
	} {
		require.NoError(t, conn.Write(t.Context(), kind, []byte(data)))
		gotKind, got, err := conn.Read(t.Context())
		require.NoError(t, err)
		assert.True(t, kind == gotKind && data+masked == string(got))
	}
	_, _, err = conn.Read(t.Context())
	assert.EqualValues(t, goingAway, websocket.CloseStatus(err))
	require.Len(t, w.seen(Request), 1)
	assert.Equal(t, http.StatusSwitchingProtocols, w.seen(Request)[0].Status)
}
