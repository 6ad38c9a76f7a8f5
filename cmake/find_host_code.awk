# Reads the PTX of `nvcc -G`, and prints an error for each place where a kernel uses host code. There,
# a host function or variable has the address 0. checked_nvcc.sh runs this.

function is_standard(name) { return name ~ /^_Z(N[KRO]*)?(St|9__gnu_cxx)/ }
function is_library(name) { return is_standard(name) || name ~ /^_Z(N[KRO]*)?7opgraft6detail/ }

# A place is "<file number> <line>".
function path_of(place, parts) { split(place, parts); return paths[parts[1]] }
function line_of(place, parts) { split(place, parts); return parts[2] }

function source_at(place, count,    path, first, number, line, text) {
  path = path_of(place)
  first = line_of(place)
  while (path != "" && ++number < first + count && (getline line < path) > 0) {
    if (number >= first) text = text line
  }
  close(path)
  return text
}

function add_fault(place, message) {
  faults++
  fault_function[faults] = current
  fault_place[faults] = place
  fault_message[faults] = message
}

# Whether a register holds a constant or a scaled index, to which no pointer has been added.
function is_offset(register,    parts) {
  if (register !~ /^%/) return register ~ /^-?[0-9]+$/
  if (assignments[register] != 1) return 0
  split(definition[register], parts)
  if (parts[1] ~ /^mov/) return parts[3] ~ /^[0-9]+$/
  if (parts[1] ~ /^add/) return is_offset(parts[3]) && is_offset(parts[4])
  # Dividing and then multiplying is how a pointer is aligned.
  return parts[1] ~ /^(shl|mul)/ && definition[parts[3]] !~ /^(shr|div)/
}

function end_function(    i) {
  for (i = 1; i <= uses; i++) {
    if (is_offset(use_register[i])) add_fault(use_place[i], use_message[i])
    else if (use_message[i] == CALL) add_fault(use_place[i], POINTER)
  }
  uses = 0
  split("", assignments)
  split("", definition)
}

function add_use(register, message) {
  uses++
  use_register[uses] = register
  use_place[uses] = place
  use_message[uses] = message
}

function add_callee(name) {
  callees[current] = callees[current] " " name
  call_place[current, name] = place
}

BEGIN {
  CALL = "calls a __host__ function. Mark your own functions OPGRAFT_HD. Of the standard library, " \
         "only math and constexpr functions run on a GPU. In place of a std::vector, use a SmallList"
  POINTER = "calls a __host__ function through a pointer, or a virtual one. Pass a lambda instead"
  VARIABLE = "uses a __host__ variable. Pass it to the kernel by value, or define it in the function"
  CONTAINER = "reads a std::vector or std::string, whose items are in __host__ memory. " \
              "Make a list attribute an opgraft::SmallList<T>"
}

$1 == ".file" {
  path = $0
  sub(/^[^"]*"/, "", path)
  sub(/"[^"]*$/, "", path)
  # nvcc has made the path absolute. Without that, it reads as in nvcc's own messages.
  if (index(path, ENVIRON["PWD"] "/") == 1) path = substr(path, length(ENVIRON["PWD"]) + 2)
  paths[$2] = path
  next
}

/^[^\t]*\.(entry|func)[ \t]/ {
  current = $0
  sub(/^.*\.(entry|func)[ \t]+(\([^)]*\)[ \t]*)?/, "", current)
  sub(/[( \t;].*/, "", current)
  if (/\.entry/) reached[queue[++queued] = current] = 1
  else is_function[current] = 1
  next
}

# Taking the address of a device function, in code or in the initial value of a table.
$1 ~ /^mov/ || /^[^\t]*\.(global|const) .*=/ {
  count = split($0, names, /[^A-Za-z0-9_$]+/)
  for (i = 1; i <= count; i++) {
    if (!(names[i] in is_function)) continue
    has_function_pointers = 1
    if (is_in_body) add_callee(names[i])
  }
}

/^[{]/ {
  is_in_body = 1
  place = ""
  # From C++20 on these accessors are constexpr, so nvcc compiles them for the device.
  if (current ~ /^_ZNK?St(6vector|7__cxx1112basic_string)I.*E(ixEm|2atEm|(4data|5begin|5front|4back)Ev)$/) {
    add_fault("", CONTAINER)
  }
  next
}
/^[}]/ {
  end_function()
  is_in_body = 0
}
!is_in_body { next }

$1 == ".loc" {
  place = $2 " " ($3 + 0)
  next
}

{ gsub(/[,;]/, " ") }

# The target of a call is on the line after it.
is_target {
  is_target = 0
  if ($1 ~ /^%/) add_use($1, CALL)
  else add_callee($1)
}
$1 ~ /^call(\.uni)?$/ { is_target = 1 }

$2 ~ /^%rd/ {
  assignments[$2]++
  definition[$2] = $0
}

# A load or a store through a generic address.
$1 ~ /^(ld|st)(\.v[0-9])?\.[a-z][0-9]+$/ && match($0, /\[%rd[0-9]+/) {
  add_use(substr($0, RSTART + 1, RLENGTH - 1), VARIABLE)
}

END {
  for (i = 1; i <= queued; i++) {
    count = split(callees[queue[i]], names)
    for (j = 1; j <= count; j++) {
      if (names[j] in reached) continue
      reached[queue[++queued] = names[j]] = 1
      caller[names[j]] = queue[i]
    }
  }

  for (i = 1; i <= faults; i++) {
    name = fault_function[i]
    place = fault_place[i]
    if (!(name in reached)) continue
    if (fault_message[i] == POINTER && has_function_pointers) continue
    # Such as std::array::at, which is correct on a GPU for every valid index.
    if (is_standard(name) && source_at(place, 3) ~ /__throw_|__glibcxx_assert/) continue

    # The author's own line says more than one in a library, if the kernel passes through any.
    while (is_library(name) && name in caller) {
      place = call_place[caller[name], name]
      name = caller[name]
    }
    if (is_library(name) && fault_place[i] != "") place = fault_place[i]
    if (reported[place]++) continue
    print path_of(place) "(" line_of(place) "): error: a CUDA kernel " fault_message[i]
    errors++
  }
  exit (errors > 0)
}
