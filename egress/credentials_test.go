package egress

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"
)

func TestAPlaceholderHasItsTokensShape(t *testing.T) {
	w, _ := newKeyedWorld(t)
	got := w.record()
	for _, s := range shapes {
		t.Setenv("HOST_KEY", s.prefix+"dummy-of-one-length")
		placeholder := w.Env()["KEY"]
		t.Setenv("HOST_KEY", s.prefix+"dummy-of-quite-another-length")
		assert.Equal(t, placeholder, w.Env()["KEY"], "nothing but the prefix shows")
		assert.True(t, strings.HasPrefix(placeholder, s.prefix), placeholder)

		t.Setenv("HOST_KEY", realValue) // a process keeps its placeholder when the value changes its kind
		w.get("https://api.test", "Authorization", "Bearer "+placeholder)
		assert.Contains(t, <-got, "[Bearer "+realValue+"]")
		w.requireDenied(w.get("https://api.test", "Authorization", placeholder[:len(placeholder)-1]), MisplacedPlaceholder)
	}
	assert.Regexp(t, `^ghp_[0-9a-f]{36}$`, w.Identity().PlaceholderFor("KEY", "ghp_dummy-dummy-dummy"))
}

func TestWhereASecretMayStand(t *testing.T) {
	w, key := newKeyedWorld(t)
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		fmt.Fprint(rw, r.URL.Query().Get("key") == realValue, " ", r.URL.RawQuery, r.Header["X-Goog-Api-Key"], r.Header["Api-Key"])
	})
	mask := strings.Repeat("*", len(realValue))
	assert.Equal(t, "false ["+mask+"] ["+mask+"]", w.get("https://api.test", "X-Goog-Api-Key", key, "api-key", key).text)
	assert.Contains(t, w.get("https://api.test", "X-Token", key).text, "--secret KEY@api.test:443=X-Token")
	assert.Contains(t, w.get("https://api.test?key="+key).text, "--secret KEY@api.test:443=?key")

	policy := keyedPolicy()
	policy.Secrets[0].Query = []string{"key"}
	_, err := policy.Under(keyedPolicy())
	require.Error(t, err)
	require.NoError(t, w.SetPolicy(policy))
	assert.Equal(t, "true a=%41&key="+mask+"[] []", w.get("https://api.test?a=%41&key="+key).text)
	for _, query := range []string{"other=" + key, key + "=1", key, "key=%zz" + key} {
		w.requireDenied(w.get("https://api.test?"+query), MisplacedPlaceholder)
	}
}

func TestRangesGiveNoPartOfASecret(t *testing.T) {
	w, key := newKeyedWorld(t)
	file := realValue + strings.Repeat("a", 300) + realValue + strings.Repeat("b\n", 300) + realValue
	want := strings.ReplaceAll(file, realValue, strings.Repeat("*", len(realValue)))
	var serverRange atomic.Value
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		if instead, _ := serverRange.Load().(string); instead != "" {
			r.Header.Set("Range", instead)
		}
		rw.Header().Set("Content-MD5", "of the part")
		http.ServeContent(rw, r, "", time.Time{}, strings.NewReader(file))
	})
	client, random := w.client(true), rand.New(rand.NewPCG(25, 1))
	get := func(asked string) answer {
		return w.send(client, w.request(http.MethodGet, "https://api.test", nil, "Authorization", key, "Range", "bytes="+asked))
	}
	for range 300 {
		first, length := random.IntN(len(file)), 1+random.IntN(40)
		last := min(first+length, len(file)) - 1
		got := get(fmt.Sprint(first, "-", first+length-1))
		require.Equal(t, want[first:last+1], got.text)
		require.Equal(t, fmt.Sprintf("bytes %d-%d/%d", first, last, len(file)), got.Header.Get("Content-Range"))
		require.Empty(t, got.Header.Get("Content-MD5"))
		require.Equal(t, want[first:], get(fmt.Sprint(first, "-")).text)
		require.Equal(t, want[len(file)-length:], get(fmt.Sprint("-", length)).text)
	}
	assert.Equal(t, http.StatusRequestedRangeNotSatisfiable, get(fmt.Sprint(len(file), "-")).StatusCode)
	assert.Equal(t, want, get("0-3,4-7").text)
	for _, instead := range []string{"bytes=0-7", "bytes=4-", "bytes=0-3,4-700"} {
		serverRange.Store(instead)
		w.requireDenied(get("4-7"), UnreadableResponse)
	}
}

func TestAnIssuedTokenStaysOutside(t *testing.T) {
	const access, refresh = "dummy-access/token", "dummy-refresh-token"
	w, key := newKeyedWorld(t)
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		_, secret, _ := r.BasicAuth()
		switch isKnown := secret == realValue || r.FormValue("client_secret") == realValue || r.FormValue("refresh_token") == refresh; {
		case r.URL.Path == "/me":
			fmt.Fprint(rw, r.Header.Get("Authorization") == "Bearer "+access, r.Header.Get("Authorization"))
		case !isKnown:
			rw.WriteHeader(http.StatusUnauthorized)
		case r.Header.Get("Accept") == "xml":
			fmt.Fprintf(rw, "<access_token>%s</access_token>", access)
		case r.Header.Get("Accept") == "form":
			fmt.Fprint(rw, url.Values{"access_token": {access}}.Encode())
		default:
			rw.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(rw).Encode(map[string]any{"access_token": access, "refresh_token": refresh, "expires_in": 60})
		}
	})
	ctx := context.WithValue(t.Context(), oauth2.HTTPClient, w.client(true))
	for _, style := range []oauth2.AuthStyle{oauth2.AuthStyleInHeader, oauth2.AuthStyleInParams} {
		config := oauth2.Config{ClientID: "app", ClientSecret: key}
		config.Endpoint = oauth2.Endpoint{TokenURL: "https://api.test/oauth/token", AuthStyle: style}
		token, err := config.Exchange(ctx, "code")
		require.NoError(t, err)
		config.ClientSecret = ""
		token, err = config.TokenSource(ctx, &oauth2.Token{RefreshToken: token.RefreshToken}).Token()
		require.NoError(t, err)
		assert.NotContains(t, token.AccessToken+token.RefreshToken, "dummy")

		later := newWorld(t, keyedPolicy(), func(o *Options) { o.Identity, o.Dial, o.RootCAs = w.Identity(), w.connect, w.opts.RootCAs })
		got := later.send(w.clientOf(later), w.request(http.MethodGet, "https://api.test/me", nil, "Authorization", "Bearer "+token.AccessToken))
		assert.Equal(t, "trueBearer "+strings.Repeat("*", len(access)), got.text, "a fork or a resumed sandbox can use it")
		w.requireDenied(w.get("https://api.test/me", "X-Other", token.AccessToken), MisplacedPlaceholder)
		w.requireDenied(w.get("https://api.test/me", "Authorization", token.AccessToken+"AAAA"), MisplacedPlaceholder)
	}
	ask := func(path, accept, form string) answer {
		return w.send(w.client(true), w.request(http.MethodPost, "https://api.test"+path, strings.NewReader(form),
			"Content-Type", formType, "Accept", accept, "Authorization", basic("app:"+key)))
	}
	assert.Regexp(t, `^access_token=sandbox_token_[\w-]+$`, ask("/token", "form", "").text)
	assert.NotContains(t, ask("/any/name", "", "").text, "dummy")
	w.requireDenied(ask("/token", "xml", ""), UnreadableResponse)
	w.requireDenied(ask("/token", "", "grant_type=x&client_secret="+key+"&note="+key), MisplacedPlaceholder)
}

// clientOf is a client of another gateway, whose servers are w's.
func (w *world) clientOf(other *world) *http.Client {
	other.authority = w.authority
	return other.client(true)
}

func FuzzTokenMessage(f *testing.F) {
	f.Add([]byte(`{"access_token": "a"}`), "sandbox_token_0123456789abcdefAAAA")
	f.Add([]byte("access_token=a&scope=b"), "bytes=1-2")
	id := &Identity{seed: []byte("seed")}
	f.Fuzz(func(t *testing.T, body []byte, text string) {
		if message := parseTokenMessage(body); message.get("access_token") != "" {
			message.set("access_token", "sealed")
			assert.Equal(t, "sealed", parseTokenMessage(message.encode()).get("access_token"))
		}
		if object := firstObject(bytes.NewReader(body)); object != nil {
			assert.True(t, json.Valid(object))
		}
		_, token := openIssued(id, "KEY", [2]string{realValue}, text)
		assert.Empty(t, token)
		assert.Contains(t, text, id.findPlaceholder("KEY", text))
		header := http.Header{"Range": {text}}
		if widenRange(header, 256) != nil {
			assert.Regexp(t, `^bytes=\d*-\d*$`, header.Get("Range"))
		}
	})
}

type tokenFunc func() (*oauth2.Token, error)

func (f tokenFunc) Token() (*oauth2.Token, error) { return f() }

func TestARunOutlastsItsTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var refreshes atomic.Int64
		var isDown atomic.Bool
		source := OAuth(tokenFunc(func() (*oauth2.Token, error) {
			time.Sleep(time.Second)
			if isDown.Load() {
				return nil, errors.New("dummy-quoted")
			}
			refreshes.Add(1)
			expiry := time.Now().Add(time.Hour)
			return &oauth2.Token{AccessToken: expiry.Format(time.RFC3339), Expiry: expiry}, nil
		}))
		for range 5 * 60 {
			var requests sync.WaitGroup
			for range 10 {
				requests.Go(func() {
					value, err := source(t.Context())
					expiry, _ := time.Parse(time.RFC3339, value)
					assert.NoError(t, err)
					assert.Greater(t, time.Until(expiry), 30*time.Second)
				})
			}
			requests.Wait()
			time.Sleep(time.Minute)
		}
		assert.EqualValues(t, 6, refreshes.Load())

		last, _ := source(t.Context())
		expiry, _ := time.Parse(time.RFC3339, last)
		isDown.Store(true)
		time.Sleep(time.Until(expiry) - 30*time.Second)
		value, _ := source(t.Context())
		assert.Equal(t, last, value, "a token that is still valid outlasts a failed refresh")
		time.Sleep(time.Minute)
		_, err := Secret{Name: "KEY", Source: source}.Value(t.Context())
		assert.EqualError(t, err, "secret KEY is unavailable: the secret's function failed")
	})
}

func TestASourceThatHangsOrIsLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int64
		hanging := OAuth(tokenFunc(func() (*oauth2.Token, error) {
			if calls.Add(1) > 1 {
				<-t.Context().Done()
			}
			return &oauth2.Token{AccessToken: "dummy-token", Expiry: time.Now().Add(time.Hour)}, nil
		}))
		ctx, cancel := context.WithTimeout(t.Context(), 24*time.Hour)
		defer cancel()
		_, _ = hanging(ctx)
		time.Sleep(time.Hour - 30*time.Second)
		value, _ := hanging(ctx)
		assert.Equal(t, "dummy-token", value)
		time.Sleep(time.Minute)
		_, err := hanging(ctx)
		assert.ErrorContains(t, err, "has not answered")
		assert.EqualValues(t, 2, calls.Load())

		calls.Store(0)
		late := OAuth(tokenFunc(func() (*oauth2.Token, error) {
			calls.Add(1)
			return &oauth2.Token{AccessToken: "dummy-token", Expiry: time.Now().Add(-time.Hour)}, nil
		}))
		for range 10 {
			_, _ = late(t.Context())
		}
		assert.EqualValues(t, 1, calls.Load())
	})
}

func TestACommandGivesTokens(t *testing.T) {
	calls := filepath.Join(t.TempDir(), "calls")
	for output, lifetime := range map[string]time.Duration{
		"\ufeffdummy-token\r\n":                               time.Minute,
		`{"access_token": "dummy-token", "expires_in": 7200}`: 2 * time.Hour,
		"dummy-token.eyJleHAiOjQxMDI0NDQ4MDB9.x":              time.Until(time.Unix(4102444800, 0)),
	} {
		token, err := runForToken(t.Context(), []string{"printf", "%s", output})
		require.NoError(t, err)
		assert.Regexp(t, `^dummy-token(\.|$)`, token.AccessToken)
		assert.WithinDuration(t, time.Now().Add(lifetime), token.Expiry, 50*time.Second)
	}
	secret := Secret{Name: "KEY", Source: Command("sh", "-c", `echo >>"$0"; echo dummy-token`, calls)}
	for range 3 {
		_, err := secret.Value(t.Context())
		require.NoError(t, err)
	}
	count, _ := os.ReadFile(calls)
	assert.Len(t, count, 1)
	_, err := Secret{Name: "KEY", Source: Command("sh", "-c", "echo dummy-token >&2; exit 3")}.Value(t.Context())
	assert.EqualError(t, err, "secret KEY is unavailable: the secret's command, sh, ended with exit status 3")
}

func TestGitPresets(t *testing.T) {
	w := newWorld(t, Policy{
		Allow: []string{"git-fetch git.test/team/*", "git-push git.test/team/mine.git", "open.test"},
		Deny:  []string{"git-push open.test"},
	})
	w.serve(hello)
	for request, isAllowed := range map[string]bool{
		"GET git.test/team/a.git/info/refs?service=git-upload-pack":     true,
		"POST git.test/team/a/git-upload-pack":                          true,
		"GET git.test/team/mine/info/refs?service=git-receive-pack":     true,
		"POST git.test/team/mine.git/git-receive-pack":                  true,
		"POST open.test/a/git-upload-pack":                              true,
		"POST git.test/team/a.git/git-receive-pack":                     false,
		"GET git.test/team/a.git/info/refs?service=git-receive-pack":    false,
		"POST git.test/other/a.git/git-upload-pack":                     false,
		"POST git.test/team/a/issues":                                   false,
		"GIT-FETCH git.test/team/a":                                     false,
		"POST git.test/team/a/git-upload-pack?service=git-receive-pack": false,
		"PUT open.test/a/GIT-RECEIVE-PACK/":                             false,
	} {
		method, address, _ := strings.Cut(request, " ")
		got := w.send(w.client(true), w.request(method, "https://"+address, nil))
		assert.Equal(t, isAllowed, got.StatusCode == http.StatusOK, request)
	}
}

func TestAHookServesAWholeConnection(t *testing.T) {
	hook := ConnHandlerFunc(func(ctx context.Context, c *Conn) error {
		for lines := bufio.NewScanner(c); lines.Scan(); {
			use := Use{Op: "get", Target: lines.Text()}
			if use.Target == "private" {
				fmt.Fprintln(c, c.Report(use, Refuse("not that one")))
				continue
			}
			done, err := c.Decide(ctx, use)
			fmt.Fprintln(c, Caller(ctx), c.Host, err)
			if err == nil {
				done(nil)
			}
		}
		return nil
	})
	policy := Policy{Allow: []string{"cache.test:11211"}, Routes: []Route{{Host: "cache.test:11211", Conn: hook}}}
	w := newWorld(t, policy, func(o *Options) {
		o.Decide = func(_ context.Context, e Event) (func(Event), error) {
			if e.Path == "undecided" {
				return nil, errors.New("no")
			}
			return nil, nil
		}
	})
	conn, err := w.DialContext(t.Context(), "tcp", "cache.test:11211")
	require.NoError(t, err)
	defer conn.Close()
	answers := bufio.NewReader(conn)
	for question, want := range map[string]string{"key": "box cache.test <nil>", "private": "not that one", "undecided": "refused it"} {
		require.NoError(t, w.SetPolicy(policy))
		fmt.Fprintln(conn, question)
		got, _ := answers.ReadString('\n')
		assert.Contains(t, got, want)
	}
	assert.Len(t, w.seen(Request), 1)
	assert.Len(t, w.seen(Denied), 2)
	require.NoError(t, w.SetPolicy(Policy{Allow: policy.Allow}))
	_, _ = io.Copy(io.Discard, conn)
	w.awaitDenial(Revoked)
	assert.Empty(t, w.dialed)
}

func TestARouteCanBeInspectedOnAnyPort(t *testing.T) {
	w := newWorld(t, Policy{})
	w.serve(hello)
	route := Route{Host: "api.test:443,8443", Address: publicAddress + ":443", Inspect: true}
	require.NoError(t, w.SetPolicy(Policy{Allow: []string{route.Host}, Routes: []Route{route}}))
	for _, address := range []string{"https://api.test", "https://api.test:8443"} {
		assert.True(t, w.wasIntercepted(w.get(address)), address)
	}
}
