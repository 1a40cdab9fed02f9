package egress

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// echoBody answers with the request's body, and puts the first "dummy-" word of that in a cookie.
func echoBody(rw http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	rw.Header().Set("Content-Type", cmp.Or(r.URL.Query().Get("type"), "application/json"))
	rw.Header().Set("Set-Cookie", "t="+string(regexp.MustCompile(`dummy-[\w/-]+`).Find(body)))
	if r.URL.Query().Has("chunked") {
		_ = http.NewResponseController(rw).Flush()
		_, _ = rw.Write(body)
		return
	}
	http.ServeContent(rw, r, "", time.Time{}, strings.NewReader(string(body)))
}

func TestNoCopyOfAnIssuedTokenPasses(t *testing.T) {
	w, key := newKeyedWorld(t)
	w.serve(echoBody)
	const plain = `{"access_token": "dummy-issued"}`
	for name, c := range map[string]struct{ path, kind, ranges, answer string }{
		"nested":       {"/oauth.v2.access", formType, "", `{"access_token":"dummy-bot-token","user":{"access_token":"dummy-user"}}`},
		"only nested":  {"/token", formType, "", `{"data": {"access_token": "dummy-issued"}}`},
		"repeated":     {"/token", formType, "", `{"token": "dummy-issued/a", "access_token": "dummy-issued\/a"}`},
		"with a mark":  {"/login", formType, "", "\ufeff" + plain},
		"chunked":      {"/login?chunked", formType, "", "\n" + plain},
		"an extension": {"/oauth/token.json", "application/json", "", plain},
		"in part":      {"/token", formType, "bytes=18-", plain},
	} {
		got := w.send(w.client(true), w.request(http.MethodPost, "https://api.test"+c.path, strings.NewReader(c.answer),
			"Authorization", key, "Content-Type", c.kind, "Range", c.ranges))
		assert.Contains(t, got.text, issuedPrefix, name)
		assert.NotContains(t, fmt.Sprint(got.Header, got.text), "dummy-", name)
	}

	for path, answer := range map[string]string{
		"/token":                        `{"state": "` + strings.Repeat("a", maxTokenMessage) + `", "access_token": "dummy-issued"}`,
		"/token?type=text/event-stream": "\n" + plain,
	} {
		response, err := w.client(true).Do(w.request(http.MethodPost, "https://api.test"+path, strings.NewReader(answer),
			"Authorization", key))
		if err == nil {
			var text []byte
			text, err = io.ReadAll(response.Body)
			response.Body.Close()
			assert.False(t, strings.Contains(string(text), "dummy-"), path)
		}
		assert.Error(t, err, path)
	}
	assert.Len(t, w.seen(Denied), 2)
}

func TestOnlyTheTokensInAnAnswerChange(t *testing.T) {
	w, key := newKeyedWorld(t)
	w.serve(echoBody)
	ask := func(path, answer string) string {
		return w.send(w.client(true), w.request(http.MethodPost, "https://api.test"+path, strings.NewReader(answer),
			"Authorization", key, "Content-Type", formType)).text
	}
	for _, answer := range []string{
		"", "ok", "b=1&a=%41", `{"z": 1.0, "a": "<"}`, `{"access_token": null}`, `{"access_token": ""}`, "{}\n{}\n", "{",
		"[" + strings.Repeat("1,", maxTokenMessage) + "1]",
	} {
		for _, path := range []string{"/count_tokens", "/chat", "/chat?chunked"} {
			assert.True(t, answer == ask(path, answer), "%s %.40q", path, answer)
		}
	}
	const quoted = `{"input": {"access_token": "an-example"}}`
	assert.Equal(t, quoted, ask("/chat", quoted))
	assert.Regexp(t, `^\{"z": "<", "access_token": "sandbox_token_[\w-]+"\}\n$`, ask("/token", `{"z": "<", "access_token": "a"}`+"\n"))
}

func TestTheSearchForTokensStallsNoStream(t *testing.T) {
	w, key := newKeyedWorld(t)
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Content-Type", r.Header.Get("Accept"))
		fmt.Fprint(rw, r.URL.Query().Get("first"), "\n")
		_ = http.NewResponseController(rw).Flush()
		<-r.Context().Done()
	})
	for _, c := range []struct{ path, sent, answered, first string }{
		{"/chat", formType, "text/event-stream", "data:1"}, // curl -d calls any body a form
		{"/chat", formType, "application/json", "{}"},
		{"/chat", formType, "application/json", "[1,"},
		{"/chat", formType, "text/plain", "line"},
		{"/stream/tokens", "application/json", "application/x-ndjson", "{}"},
		{"/pkg.Service/StreamTokens", "application/grpc", "text/event-stream", "data:1"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		var body io.Reader = strings.NewReader("{}")
		if c.sent == "application/grpc" {
			open, sender := io.Pipe()
			context.AfterFunc(ctx, func() { sender.Close() })
			body = open
		}
		req := w.request(http.MethodPost, "https://api.test"+c.path+"?first="+c.first, body,
			"Authorization", key, "Content-Type", c.sent, "Accept", c.answered)
		response, err := w.client(true).Do(req.WithContext(ctx))
		if assert.NoError(t, err, c) {
			_, err = io.ReadFull(response.Body, make([]byte, len(c.first)+1))
			assert.NoError(t, err, c)
			cancel()
			response.Body.Close()
		}
		cancel()
	}
}

func TestAnIssuedTokenMayBeABearerToken(t *testing.T) {
	w, key := newKeyedWorld(t)
	policy := keyedPolicy()
	policy.Secrets[0].Headers = []string{"Apikey"}
	require.NoError(t, w.SetPolicy(policy))
	w.serve(echoBody)
	got := w.send(w.client(true), w.request(http.MethodPost, "https://api.test/token",
		strings.NewReader(`{"access_token": "dummy-issued"}`), "Apikey", key))
	token := issuedToken.FindString(got.text)
	assert.Equal(t, http.StatusOK, w.get("https://api.test", "Authorization", "Bearer "+token).StatusCode)
	w.requireDenied(w.get("https://api.test", "Authorization", "Bearer "+key), MisplacedPlaceholder)
	w.requireDenied(w.get("https://api.test", "Authorization", key+" "+token), MisplacedPlaceholder)
	w.requireDenied(w.get("https://git.test", "Authorization", "Bearer "+token), MisplacedPlaceholder)
}
