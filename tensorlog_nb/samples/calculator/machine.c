// Runs a compiled expression on a stack.
struct machine { double stack[16]; int depth, line; };
void fail(int line, const char *message);

static void require(struct machine *m, int condition, const char *message) {
  if (!condition) fail(m->line, message);
}

static void push(struct machine *m, double value) {
  require(m, m->depth < 16, "the expression is too deep");
  m->stack[m->depth++] = value;
}

static double pop(struct machine *m) { return m->stack[--m->depth]; }
static double smaller(double a, double b) { return a < b ? a : b; }

static double power(double base, int exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base)
    if (exponent % 2) result *= base;
  return result;
}

double run(struct machine *m, const char *code, const double *constants) {
  for (double right; *code; code++) switch (*code) {
    case 'k': push(m, *constants++); break;
    case '~': push(m, -pop(m)); break;
    case 's': push(m, power(pop(m), 2)); break;
    case '+': right = pop(m); push(m, pop(m) + right); break;
    case '*': right = pop(m); push(m, pop(m) * right); break;
    case '<': right = pop(m); push(m, smaller(pop(m), right)); break;
    case '^': right = pop(m); push(m, power(pop(m), right)); break;
    case '/':
      require(m, (right = pop(m)) != 0, "division by zero");
      push(m, pop(m) / right);
  }
  return pop(m);
}
