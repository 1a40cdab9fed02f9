package e2b

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// pageSize is the number of items in a page, unless the query has a limit.
const pageSize = 100

// queryOf parses a request's query, and refuses any parameter that is not among the known.
func queryOf(r *http.Request, known ...string) (url.Values, error) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return nil, badRequest("the query is malformed: %v", err)
	}
	for name := range query {
		if !slices.Contains(known, name) {
			return nil, unsupported(fmt.Sprintf("the parameter %.64q", name))
		}
	}
	return query, nil
}

// positionOf returns an item's place in a list, as a text that sorts by time. A page's token is the position
// of its last item, so the token stays valid when items come and go.
func positionOf(at time.Time, id string) string { return fmt.Sprintf("%020d %s", at.UnixNano(), id) }

// page returns the page of items that the query asks for. The newest come first, unless the query says otherwise.
func page[T any](query url.Values, byPosition map[string]T) (reply, error) {
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(pageSize)))
	last, tokenErr := base64.RawURLEncoding.DecodeString(query.Get("nextToken"))
	direction, isOrder := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if err != nil || limit < 1 || tokenErr != nil || !isOrder {
		return reply{}, badRequest("the limit, order or nextToken is malformed")
	}
	answer := reply{status: http.StatusOK}
	found := items{}
	inOrder := func(a, b string) int { return direction * strings.Compare(a, b) }
	for _, position := range slices.SortedFunc(maps.Keys(byPosition), inOrder) {
		if len(last) > 0 && inOrder(position, string(last)) <= 0 {
			continue
		}
		if len(found) == limit {
			answer.nextToken = base64.RawURLEncoding.EncodeToString(last)
			break
		}
		found = append(found, byPosition[position])
		last = []byte(position)
	}
	answer.body = found
	return answer, nil
}

// list serves GET /v2/sandboxes.
func (s *Server) list(r *http.Request, t *tenant) (reply, error) {
	return s.listWhere(t, r.URL.Query())
}

// listRunning serves GET /sandboxes, which has only the running sandboxes, and no pages.
func (s *Server) listRunning(r *http.Request, t *tenant) (reply, error) {
	query := r.URL.Query()
	query.Set("state", stateRunning)
	query.Set("limit", strconv.Itoa(s.opts.Limits.Sandboxes))
	return s.listWhere(t, query)
}

// listWhere returns a page of the tenant's sandboxes that match the query.
func (s *Server) listWhere(t *tenant, query url.Values) (reply, error) {
	matches, err := filterOf(query)
	if err != nil {
		return reply{}, err
	}
	found := map[string]detail{}
	for _, e := range s.entries() {
		if d := e.detail(); e.tenant == t && matches(d) {
			found[positionOf(d.StartedAt, d.SandboxID)] = d
		}
	}
	return page(query, found)
}

// filterOf returns a function that reports whether a sandbox matches the query.
func filterOf(query url.Values) (func(detail) bool, error) {
	states := strings.Split(cmp.Or(strings.Join(query["state"], ","), stateRunning+","+statePaused), ",")
	for _, state := range states {
		if state != stateRunning && state != statePaused {
			return nil, badRequest("a state is %s or %s", stateRunning, statePaused)
		}
	}
	var after time.Time
	if text := query.Get("startedAfter"); text != "" {
		if err := after.UnmarshalText([]byte(text)); err != nil {
			return nil, badRequest("startedAfter must be a time, as in RFC 3339")
		}
	}
	wanted, err := metadataOf(query.Get("metadata"))
	if err != nil {
		return nil, badRequest("the metadata is malformed: %v", err)
	}
	return func(d detail) bool {
		for key, value := range wanted {
			if had, ok := d.Metadata[key]; !ok || had != value {
				return false
			}
		}
		template := query.Get("template")
		hasTemplate := template == "" || template == d.TemplateID || template == d.Alias
		return hasTemplate && slices.Contains(states, d.State) && !d.StartedAt.Before(after)
	}, nil
}

// metadataOf parses the parameter metadata. That is a query itself, whose keys and values the SDKs escape twice.
func metadataOf(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	if err != nil {
		return nil, err
	}
	wanted := map[string]string{}
	for escaped := range pairs {
		key, err := url.PathUnescape(escaped)
		if err != nil {
			return nil, err
		}
		if wanted[key], err = url.PathUnescape(pairs.Get(escaped)); err != nil {
			return nil, err
		}
	}
	return wanted, nil
}
