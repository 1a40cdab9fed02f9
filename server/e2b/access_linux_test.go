package e2b_test

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox/server/e2b"
)

func signedURL(path, operation, token string) string {
	sum := sha256.Sum256([]byte(path + ":" + operation + "::" + token))
	return "/files?" + url.Values{"path": {path},
		"signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}.Encode()
}

func TestEveryRouteNeedsItsOwnersCredential(t *testing.T) {
	f := newFixture(t, nil)
	f.as(aliceKey, "POST /volumes", `{"name": "hers"}`).must(t, http.StatusCreated)
	hers, his := f.create(aliceKey, `, "metadata": {"owner": "hers"}`), f.create(bobKey, "")
	hers.call("POST /files?path=/file", "hers").must(t, http.StatusOK)
	f.as(aliceKey, "POST /sandboxes/"+hers.ID+"/snapshots", `{"name": "hers", "memory": false}`).
		must(t, http.StatusCreated)

	f.requestBuild("hers-too")

	control, inGuest := e2b.Routes()
	for _, pattern := range control {
		route := strings.NewReplacer("{id}", hers.ID, "{name}", "hers", "{name...}", "hers",
			"{part}", "tags").Replace(pattern)
		if strings.Contains(pattern, "/templates/{name}") {
			route = strings.Replace(route, "hers", "hers-too", 1)
		}
		if pattern == "/" {
			route = "GET /templates"
		}
		for _, wrong := range []string{"", "e2b_dummy_key_of_no_tenant", aliceKey[1:], hers.Access} {
			assert.Equal(t, http.StatusUnauthorized, f.as(wrong, route, "").status, route)
		}
		assert.Equal(t, http.StatusUnauthorized, hers.call(route, "").status, route)
		switch seen := f.as(bobKey, route, ""); {
		case strings.Contains(pattern, "{"):
			assert.Equal(t, http.StatusNotFound, seen.status, route)
		default:
			assert.NotContains(t, seen.text, "hers", route)
		}
	}
	for _, members := range []string{
		`"templateID": "hers"`, `"templateID": "base", "volumeMounts": [{"name": "hers", "path": "/v"}]`,
	} {
		assert.Equal(t, http.StatusNotFound, f.as(bobKey, "POST /sandboxes", "{"+members+"}").status, members)
	}

	for _, pattern := range inGuest {
		route := strings.Replace(pattern, "{id}", "python", 1)
		for _, wrong := range [][]string{
			{}, {"X-Api-Key", aliceKey}, {"X-Access-Token", aliceKey}, {"X-Access-Token", hers.Traffic},
			{"X-Access-Token", hers.Access + "x"},
			{"X-Access-Token", his.Access, "E2b-Traffic-Access-Token", his.Traffic, "X-Api-Key", bobKey},
		} {
			for _, naming := range [][]string{{"E2b-Sandbox-Id", hers.ID}, {"Host", "49983-" + hers.ID + ".guests.test"}} {
				assert.Equal(t, http.StatusUnauthorized, f.ask(route, "{}", append(naming, wrong...)...).status, "%s %q", route,
					wrong)
			}
		}
		withTraffic := f.ask(route, "{}", "E2b-Sandbox-Id", hers.ID, "E2b-Traffic-Access-Token", hers.Traffic)
		assert.Equal(t, !strings.Contains(route, "/contexts"), withTraffic.status == http.StatusUnauthorized, route)
	}
	for _, wrong := range []string{"", hers.Access, his.Traffic, aliceKey} {
		f.ask("GET /", "", "Host", "80-"+hers.ID+".guests.test", "E2b-Traffic-Access-Token", wrong).
			must(t, http.StatusForbidden)
	}

	assert.Equal(t, "hers", f.ask("GET "+signedURL("/file", "read", hers.Access), "").must(t, http.StatusOK).text)
	for _, route := range []string{
		"GET " + signedURL("/file", "write", hers.Access), "POST " + signedURL("/file", "read", hers.Access),
		"GET " + signedURL("/file", "read", ""),
	} {
		f.ask(route, "").must(t, http.StatusUnauthorized)
	}
	f.ask("GET "+signedURL("/file", "read", his.Access), "", "E2b-Sandbox-Id", hers.ID).must(t, http.StatusUnauthorized)
	f.ask("GET "+signedURL("/file", "read", his.Access), "").must(t, http.StatusNotFound)
	assert.Equal(t, "hers", hers.call("GET /files?path=/file", "").text, "and none of that has harmed it")
}

func TestAClientCannotPassTheOperator(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) { o.Ceiling = e2b.Ceiling{Allow: []string{"asked.test"}, Memory: 256 << 20} })
	for members, status := range map[string]int{
		`"templateID": "host"`:           404,
		`"templateID": "dir:/"`:          404,
		`"templateID": "../a"`:           404,
		`"image": "host"`:                501,
		`"binds": []`:                    501,
		`"mcp": {}`:                      501,
		`"iam": {"tokens": {"a": {}}}`:   501,
		`"pausedRetentionSeconds": 3600`: 501,
		`"memoryMB": 257`:                403,
		`"memoryMB": -1`:                 403,
		`"cpuCount": 64`:                 403,
		`"timeout": 86401`:               400,
		`"timeout": "1"`:                 400,
		`"envVars": {"A=": ""}`:          400,
		`"metadata": {"a": "` + strings.Repeat("x", 300<<10) + `"}`:  400,
		`"a": "` + strings.Repeat("x", 5<<20) + `"`:                  413,
		`"network": {"allowOut": ["other.test"]}`:                    403,
		`"network": {"allowOut": ["0.0.0.0/0"]}`:                     403,
		`"network": {"allowOut": ["asked.test:22"]}`:                 403,
		`"network": {"allowOut": ["192.0.2.1"]}`:                     501,
		`"network": {"denyOut": ["192.0.2.0/24"]}`:                   501,
		`"network": {"allowOut": ["@group"]}`:                        400,
		`"network": {"egressProxy": {"address": "proxy.test:1080"}}`: 501,
		`"network": {"rules": {"a.test": []}}`:                       501,
		`"network": {"routes": []}`:                                  501,
		`"network": {"maskRequestHost": "a\r\nb"}`:                   400,
	} {
		got := f.as(aliceKey, "POST /v2/sandboxes", `{"templateID": "base", `+members+`}`)
		assert.Equal(t, status, got.status, "%.80s: %s", members, got.text)
		assert.Contains(t, got.text, fmt.Sprintf(`{"code":%d,"message":`, status))
	}
	assert.Equal(t, "[]\n", f.as(aliceKey, "GET /v2/sandboxes", "").text)

	b := f.create(aliceKey,
		`, "memoryMB": 256, "iam": null, "network": {"allowOut": ["asked.test", "a.open.test"], "rules": {}}`)
	assert.Contains(t, f.as(aliceKey, "GET /sandboxes/"+b.ID, "").text, `"memoryMB":256`)
	f.as(aliceKey, "PUT /sandboxes/"+b.ID+"/network", `{"allowOut": ["*.test"]}`).must(t, http.StatusForbidden)
	f.as(aliceKey, "POST /secrets", "{}").must(t, http.StatusNotImplemented)
	f.as(aliceKey, "GET /v2/sandboxes?team=b", "").must(t, http.StatusNotImplemented)
	b.call("POST /process.Process/Reboot", "{}").must(t, http.StatusNotImplemented)
}
