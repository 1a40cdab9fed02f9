package e2b

import (
	"fmt"
	"net/http"
)

// route registers every route with s.mux.
func (s *Server) route() {
	for pattern, handle := range s.controlRoutes() {
		s.mux.Handle(pattern, s.withAPIKey(handle))
	}
	for pattern, handle := range s.instanceRoutes() {
		s.mux.Handle(pattern, s.withAccessToken(handle))
	}
	s.mux.HandleFunc(buildFilesRoute, s.receiveBuildFiles)
}

// controlRoutes returns the routes that need an API key.
func (s *Server) controlRoutes() map[string]controlHandler {
	return map[string]controlHandler{
		"POST /sandboxes":                 s.create,
		"POST /v2/sandboxes":              s.create,
		"GET /sandboxes":                  s.listRunning,
		"GET /v2/sandboxes":               s.list,
		"GET /sandboxes/{id}":             s.withEntry(s.describe),
		"DELETE /sandboxes/{id}":          s.withEntry(s.kill),
		"POST /sandboxes/{id}/connect":    s.withEntry(s.connect),
		"POST /v2/sandboxes/{id}/connect": s.withEntry(s.connect),
		"POST /sandboxes/{id}/resume":     s.withEntry(s.connect),
		"POST /sandboxes/{id}/pause":      s.withEntry(s.pause),
		"POST /sandboxes/{id}/timeout":    s.withEntry(s.setTimeout),
		"POST /sandboxes/{id}/fork":       s.withEntry(s.fork),
		"PUT /sandboxes/{id}/network":     s.withEntry(s.setNetwork),
		"GET /sandboxes/{id}/metrics":     s.withEntry(s.metrics),
		"GET /sandboxes/{id}/logs":        s.withEntry(s.logsAsLines),
		"GET /v2/sandboxes/{id}/logs":     s.withEntry(s.logs),
		"POST /sandboxes/{id}/snapshots":  s.withEntry(s.takeSnapshot),
		"GET /snapshots":                  s.listSnapshots,
		"DELETE /templates/{name...}":     s.deleteTemplate,
		"POST /volumes":                   s.createVolume,
		"GET /volumes":                    s.listVolumes,
		"GET /volumes/{name}":             s.describeVolume,
		"DELETE /volumes/{name}":          s.deleteVolume,
		"/":                               unknownRoute,

		"POST /v3/templates":                          s.requestBuild,
		"GET /templates":                              s.listTemplates,
		"GET /v2/templates":                           s.listTemplates,
		"GET /templates/{name}":                       s.withTemplate(describeTemplate),
		"GET /v2/templates/{name}":                    s.withTemplate(describeTemplate),
		"GET /templates/{name}/{part}":                s.describeTemplatePart,
		"GET /templates/{name}/files/{hash}":          s.withTemplate(s.offerUpload),
		"POST /v2/templates/{name}/builds/{build}":    s.withTemplate(s.startBuild),
		"GET /templates/{name}/builds/{build}/status": s.withTemplate(s.buildStatus),
		"GET /templates/{name}/builds/{build}/logs":   s.withTemplate(s.buildLogs),
		"POST /templates/tags":                        s.assignTags,
		"DELETE /templates/tags":                      s.removeTags,
	}
}

// parameters lists what the query of each control route may have.
var parameters = map[string][]string{
	"GET /sandboxes":              {"metadata"},
	"GET /v2/sandboxes":           {"metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"},
	"GET /snapshots":              {"sandboxID", "name", "limit", "nextToken"},
	"GET /sandboxes/{id}/metrics": {"start", "end"},
	"GET /sandboxes/{id}/logs":    {"start", "limit"},
	"GET /v2/sandboxes/{id}/logs": {"cursor", "limit", "direction", "level", "search"},

	"GET /templates":                              {"teamID"},
	"GET /v2/templates":                           {"teamID", "limit", "nextToken"},
	"GET /templates/{name}/{part}":                {"statuses", "tags", "limit", "nextToken"},
	"GET /templates/{name}/builds/{build}/status": {"logsOffset", "limit"},
	"GET /templates/{name}/builds/{build}/logs":   {"cursor", "limit"},
}

const processRoute, uploadRoute = "POST /process.Process/", "POST /files"

// instanceRoutes returns the routes that need a sandbox's access token.
func (s *Server) instanceRoutes() map[string]instanceHandler {
	return map[string]instanceHandler{
		"GET /health":                  health,
		"GET /files":                   download,
		uploadRoute:                    s.upload,
		"POST /execute":                execute,
		"GET /contexts":                listContexts,
		"POST /contexts":               createContext,
		"DELETE /contexts/{id}":        deleteContext,
		"POST /contexts/{id}/restart":  restartContext,
		processRoute:                   procedures(processService()),
		"POST /filesystem.Filesystem/": procedures(filesystemService()),
	}
}

func unknownRoute(r *http.Request, _ *tenant) (reply, error) {
	return reply{}, unsupported(fmt.Sprintf("%.16s %.200q", r.Method, r.URL.Path))
}

// A controlHandler serves a request that has a tenant's API key.
type controlHandler func(*http.Request, *tenant) (reply, error)

// A reply is the answer of a control route.
type reply struct {
	status int
	// body is sent as JSON, unless it is nil.
	body any
	// nextToken is set if a list has another page.
	nextToken string
}

var noContent = reply{status: http.StatusNoContent}

func (r reply) write(w http.ResponseWriter) {
	if r.nextToken != "" {
		w.Header().Set("X-Next-Token", r.nextToken)
	}
	if r.body == nil {
		w.WriteHeader(r.status)
		return
	}
	writeJSON(w, r.status, r.body)
}
